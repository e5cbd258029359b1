package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"encoding/gob"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/internal/connectx"
	"github.com/purerdma/purerdma/uverbs"
)

// A variant is a device, a kernel and the settings of the libraries.
type variant struct {
	name   string
	config model.Config
	layer  model.LinkLayer
	// writeRoute makes the provider use write() on a kernel that has the ioctl.
	writeRoute  bool
	noBlueFlame bool
	rounds      int
}

// fullRounds lets a program break a connection in every way, and use every window.
const fullRounds, fewRounds = 96, 24

var (
	roce       = variant{name: "RoCE", layer: model.RoCE, rounds: fullRounds}
	infiniBand = variant{name: "InfiniBand", layer: model.InfiniBand, rounds: fullRounds}

	variants = []variant{
		roce, infiniBand,
		{name: "virtual function", layer: model.InfiniBand, config: model.Config{VirtualFunction: true}, rounds: fewRounds},
		{name: "CQE version 0, port 2", layer: model.RoCE, config: model.Config{CQEVersion0: true, TwoPorts: true}, rounds: fewRounds},
		{name: "no write combining", layer: model.RoCE, config: model.Config{NoWriteCombining: true}, rounds: fewRounds},
		{name: "BlueFlame off", layer: model.InfiniBand, noBlueFlame: true, rounds: fewRounds},
		{name: "static UARs", layer: model.RoCE, config: model.Config{StaticUARs: true}, rounds: fewRounds},
		{name: "static UARs, no write combining", layer: model.RoCE, config: model.Config{StaticUARs: true, NoWriteCombining: true}, rounds: fewRounds},
		{name: "no ioctl", layer: model.RoCE, config: model.Config{NoIoctl: true}, rounds: fewRounds},
		{name: "write route, BlueFlame off", layer: model.InfiniBand, config: model.Config{StaticUARs: true}, writeRoute: true, noBlueFlame: true, rounds: fewRounds},
	}
)

var cInterpreter = compiled("interpreter")

// libmlx5 returns the command of the C interpreter. Scatter-to-CQE is off, as it
// is in the provider.
func (v variant) libmlx5(t *testing.T) []string {
	return []string{"env", "MLX5_SCATTER_TO_CQE=0", "MLX5_SHUT_UP_BF=" + digit(v.noBlueFlame), cInterpreter(t)}
}

// provider returns the command of the Go interpreter in a build of this package.
func (v variant) provider(binary string, environment ...string) []string {
	route := uverbs.RouteAuto
	if v.writeRoute {
		route = uverbs.RouteWrite
	}
	command := append([]string{"env", "PURERDMA_BLUEFLAME=" + digit(!v.noBlueFlame)}, environment...)
	return append(command, binary, roleInterpreter, strconv.Itoa(int(route)))
}

func digit(on bool) string { return map[bool]string{false: "0", true: "1"}[on] }

// run runs a program under a new model, whose numbers and keys therefore repeat.
func (v variant) run(t *testing.T, plan plan, first, second []string) (result transcript) {
	t.Helper()
	plan.Config, plan.Interpreters = v.config, [2][]string{first, second}
	plan.Config.Devices = []model.LinkLayer{v.layer, v.layer}
	if v.writeRoute && first[len(first)-2] == roleInterpreter {
		plan.Config.StaticUARs = false // libmlx5 has them only if the kernel has no others
	}
	var input, output, complaints bytes.Buffer
	require.NoError(t, gob.NewEncoder(&input).Encode(plan))
	cmd := model.Command(plan.Config, self, roleProgram)
	// The processes take turns, so more threads would only spin. The race detector
	// would sleep for a second at each exit.
	cmd.Env = append(cmd.Env, "GOMAXPROCS=1", "GORACE=atexit_sleep_ms=0")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = &input, &output, &complaints
	err := cmd.Run()
	finished(t, cmd, err, complaints.String())
	require.NoError(t, gob.NewDecoder(&output).Decode(&result))
	if result.Failure != "" && len(result.Steps) > 0 {
		result.Failure += fmt.Sprintf(", after %q\n%s", result.Steps[len(result.Steps)-1].Instruction, &complaints)
	}
	return result
}

// reference runs a program through libmlx5 at both ends.
func (v variant) reference(t *testing.T, plan plan) transcript {
	t.Helper()
	result := v.run(t, plan, v.libmlx5(t), v.libmlx5(t))
	require.Empty(t, result.Failure, "libmlx5 does not do what the program predicts")
	return result
}

func (v variant) requireSame(t *testing.T, reference, other transcript) {
	t.Helper()
	if difference := v.canonical(reference).difference(v.canonical(other)); difference != "" {
		t.Fatal(difference + "\n" + other.Failure)
	}
}

func TestProviderEqualsLibmlx5(t *testing.T) {
	t.Parallel()
	seeds := 1
	if testenv.Soak() {
		seeds = 20
	}
	for i, v := range variants {
		t.Run(v.name, func(t *testing.T) {
			t.Parallel()
			for n := range seeds {
				plan := plan{Seed: uint64(n*len(variants) + i), Rounds: v.rounds, Extras: v.rounds == fullRounds}
				t.Log("seed", plan.Seed)
				reference := v.reference(t, plan)
				v.requireSame(t, reference, v.run(t, plan, v.provider(self), v.provider(self)))
				if v.rounds == fullRounds && n == 0 {
					assert.Subset(t, covered(reference), everything)
					assert.Subset(t, covered(reference), []string{"REG_DMABUF_MR", "REREG_MR"})
				}
			}
		})
	}
}

func TestProviderTalksToLibmlx5InBothRoles(t *testing.T) {
	t.Parallel()
	for _, v := range []variant{roce, infiniBand} {
		t.Run(v.name, func(t *testing.T) {
			t.Parallel()
			plan := plan{Seed: 1000, Rounds: fullRounds / 2}
			assert.Empty(t, v.run(t, plan, v.provider(self), v.libmlx5(t)).Failure)
			assert.Empty(t, v.run(t, plan, v.libmlx5(t), v.provider(self)).Failure)
		})
	}
}

func TestCountersWrapAsInLibmlx5(t *testing.T) {
	t.Parallel()
	plan := plan{Seed: 1001, Rounds: 80, Wrap: true}
	reference := roce.reference(t, plan)
	roce.requireSame(t, reference, roce.run(t, plan, roce.provider(self), roce.provider(self)))
	assert.Subset(t, covered(reference), []string{"wrap of qp word 0", "wrap of qp word 1", "wrap of srq word 0"})
}

// This needs no C, so it also runs in the arm64 guest. The program checks the
// completions and the memory, and the model checks the doorbells.
func TestBlueFlameStoresHoldTheirWQEs(t *testing.T) {
	t.Parallel()
	result := roce.run(t, plan{Rounds: fullRounds}, roce.provider(self), roce.provider(self))
	require.Empty(t, result.Failure)
	assert.Subset(t, covered(result), everything)
	for _, s := range result.Steps {
		var stored []byte
		for _, e := range s.Events {
			if e.Kind == connectx.EventRegister && len(e.Data) > 8 {
				stored = append(e.Data, make([]byte, 256)...)
			} else if e.Kind == connectx.EventSendWQE && stored != nil {
				require.Equal(t, []byte(e.Data), stored[:len(e.Data)], s.Instruction)
			}
		}
	}
}

// everything is what a full program must contain, so that a change of the
// generator cannot weaken the comparison unnoticed.
var everything = []string{
	"opcode 0x1", "opcode 0x8", "opcode 0x9", "opcode 0xa", "opcode 0xb", "opcode 0x10", "opcode 0x11", "opcode 0x12", "opcode 0x25",
	"fence 0", "fence 1", "fence 4", "inline data across the end", "BlueFlame across the end",
	"doorbell", "BlueFlame", "arming 0", "arming 3", "srq", "recv", "RESIZE_CQ", "MODIFY_SRQ", "ALLOC_MW", "full queue",
	"syndrome 0x1", "syndrome 0x4", "syndrome 0x5", "syndrome 0x12", "syndrome 0x13",
}

// covered names the things that happen in a transcript.
func covered(t transcript) (names []string) {
	seen := map[string]bool{}
	see := func(condition bool, format string, args ...any) {
		if name := fmt.Sprintf(format, args...); condition && !seen[name] {
			seen[name], names = true, append(names, name)
		}
	}
	ringBlocks, lastRecord := map[uint32]uint32{}, map[string]uint32{}
	for _, s := range t.Steps {
		see(strings.Contains(s.Instruction, "post_") && s.Answer[0] == 0, "full queue")
		blueFlame := false
		for _, e := range s.Events {
			see(true, "%s", e.Kind)
			switch e.Kind {
			case connectx.EventCommand:
				see(true, "%s", e.Name)
				if e.Name == "CREATE_QP" {
					ringBlocks[uint32(e.Attrs["Resp.QPN"])] = binary.LittleEndian.Uint32(e.Data[16:])
				}
			case connectx.EventRegister:
				blueFlame = len(e.Data) > 8
				see(blueFlame, "BlueFlame")
				see(!blueFlame && e.Index >= 0x800, "doorbell")
				see(e.Index == 0x20, "arming %d", e.Data[0]>>4)
			case connectx.EventSendWQE:
				see(true, "opcode %#x", e.Data[3])
				see(true, "fence %d", e.Data[11]>>5)
				room := int(ringBlocks[e.Number]-e.Index%ringBlocks[e.Number]) * 64
				see(e.Data[3] == opcodeWrite && inlineEnd(e.Data, 32) > room || e.Data[3] == 0xa && inlineEnd(e.Data, 16) > room,
					"inline data across the end")
				see(blueFlame && len(e.Data) > room, "BlueFlame across the end")
			case connectx.EventCQE:
				see(e.Data[63]>>4 >= 13, "syndrome %#x", e.Data[55])
			case connectx.EventRecord:
				for word := range len(e.Data) / 4 {
					key, now := fmt.Sprint(e.Context, e.Name, e.Number, word), binary.BigEndian.Uint32(e.Data[4*word:])
					see(lastRecord[key] > 0xff00 && now < 0x100, "wrap of %s word %d", e.Name, word)
					lastRecord[key] = now
				}
			}
		}
	}
	return names
}
