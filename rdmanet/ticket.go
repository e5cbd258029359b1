package rdmanet

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"net/netip"
)

// A ticket is what a listener puts in a look-up's answer, and the dialer in its
// request. It gives the listener the IP addresses that the look-up had, which GIDs
// do not tell on InfiniBand or loopback. Only a dialer that receives at its address
// can have one, so a firewall's rule for the UDP port decides who connects by RDMA.
//
// It is a signature, the listener's address in 16 bytes, and the dialer's with its zone.
const signatureSize, addressSize = 16, 16

// ticketKey signs the tickets of one listener.
type ticketKey [32]byte

func newTicketKey() (k ticketKey) {
	_, _ = rand.Read(k[:]) // it never fails
	return k
}

func (k *ticketKey) sign(addresses []byte) []byte {
	mac := hmac.New(sha256.New, k[:])
	mac.Write(addresses)
	return mac.Sum(nil)[:signatureSize]
}

func (k *ticketKey) issue(local, remote netip.Addr) string {
	own := local.As16()
	addresses, _ := remote.AppendBinary(own[:]) // it never fails
	return string(k.sign(addresses)) + string(addresses)
}

// read returns the addresses of a ticket that this key has issued.
func (k *ticketKey) read(ticket []byte) (local, remote netip.Addr, ok bool) {
	if len(ticket) <= signatureSize+addressSize {
		return local, remote, false
	}
	addresses := ticket[signatureSize:]
	if !hmac.Equal(ticket[:signatureSize], k.sign(addresses)) || remote.UnmarshalBinary(addresses[addressSize:]) != nil {
		return local, remote, false
	}
	if local = netip.AddrFrom16([addressSize]byte(addresses)).Unmap(); local.IsLinkLocalUnicast() {
		local = local.WithZone(remote.Zone())
	}
	return local, remote, true
}
