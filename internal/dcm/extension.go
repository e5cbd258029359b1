package dcm

import "net/netip"

// Extension is what two Go ends tell each other in bytes that uDAPL and release 0ed3243
// send as zeros and do not read.
type Extension struct {
	// NeedsGRH asks for a GRH on an InfiniBand path that a LID alone would describe.
	NeedsGRH bool
	// Heartbeats, in an scm request, says that the dialer takes Heartbeat bytes on the
	// connected socket. The listener repeats it if it does too, and then both may send them.
	Heartbeats bool
	// Choices, in an scm request, are the RoCE v2 GIDs that the dialer can send from,
	// its favourite first. In the reply it is the one that the listener has taken.
	// Those that do not fit are not sent.
	Choices []Choice
}

// Heartbeat keeps a proxy from closing a quiet socket. It is no part of DisconnectWord.
const Heartbeat = "\xff"

// Choice is a source GID, and the MTU in bytes of the path from it.
type Choice struct {
	GID [16]byte
	MTU int
}

// Carrier lets a public type that embeds it hold an Extension, for ExtensionOf,
// without an exported name.
type Carrier struct{ e Extension }

func (c *Carrier) extension() *Extension { return &c.e }

// ExtensionOf returns the Extension that a value with a Carrier holds.
func ExtensionOf(c interface{ extension() *Extension }) *Extension { return c.extension() }

const (
	offFlags       = 34 // padding in uDAPL's struct
	flagNeedsGRH   = 1
	flagHeartbeats = 2

	// uDAPL's two alternate addresses hold choicesMagic and then the choices. Each is
	// a byte with its MTU's code and choiceIPv6, and an address of 4 or 16 bytes.
	offChoices   = 92
	choicesMagic = "pG"
	choiceIPv6   = 0x80
)

func putChoices(header []byte, choices []Choice) {
	if len(choices) == 0 {
		return
	}
	room := header[offChoices:HeaderSize]
	room = room[copy(room, choicesMagic):]
	for _, c := range choices {
		ip, kind := netip.AddrFrom16(c.GID).Unmap(), mtuCode(c.MTU)
		if ip.Is6() {
			kind |= choiceIPv6
		}
		if entry := append([]byte{kind}, ip.AsSlice()...); len(entry) <= len(room) {
			room = room[copy(room, entry):]
		}
	}
}

// decodeChoices stops at the first entry that is not valid, which is also how the list ends.
func decodeChoices(header []byte) (choices []Choice) {
	if string(header[offChoices:][:len(choicesMagic)]) != choicesMagic {
		return nil
	}
	for rest := header[offChoices+len(choicesMagic) : HeaderSize]; len(rest) > 0; {
		code, size := rest[0]&^choiceIPv6, 4
		if rest[0]&choiceIPv6 != 0 {
			size = 16
		}
		if code < mtuCode(minMTU) || code > mtuCode(maxMTU) || len(rest) <= size {
			break
		}
		ip, _ := netip.AddrFromSlice(rest[1:][:size])
		if ip.Unmap().IsUnspecified() {
			break
		}
		choices, rest = append(choices, Choice{ip.As16(), minMTU << (code - 1)}), rest[1+size:]
	}
	return choices
}
