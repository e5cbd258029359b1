package examples_test

import (
	"bufio"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestKVCache(t *testing.T) {
	device.Logic(t)
	const blockSize, count = 4 << 10, 700
	random, address := rand.NewChaCha8([32]byte{}), cmtest.AnyPort(device.Require(t).Addr)
	var blocks []byte
	serve := func() *server {
		file := filepath.Join(t.TempDir(), "blocks")
		blocks = make([]byte, count*blockSize)
		_, _ = random.Read(blocks)
		require.NoError(t, os.WriteFile(file, blocks, 0o600))
		s := startServer(t, "kvcache", "serve", address, file)
		address = s.address
		return s
	}
	s := serve()

	client := command(t, "kvcache", "get", address)
	input, err := client.StdinPipe()
	require.NoError(t, err)
	output, err := client.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, client.Start())
	sums := bufio.NewScanner(output)
	fetch := func(size int) {
		t.Helper()
		sum, line := crc32.NewIEEE(), ""
		for _, number := range rand.New(random).Perm(count)[:size] {
			sum.Write(blocks[number*blockSize:][:blockSize])
			line += fmt.Sprint(number, " ")
		}
		_, err := fmt.Fprintln(input, line)
		require.NoError(t, err)
		require.True(t, sums.Scan())
		assert.Equal(t, fmt.Sprintf("%08x", sum.Sum32()), sums.Text())
	}
	fetch(512)
	fetch(0)

	// The server comes back with other blocks, after a crash and after an orderly end.
	require.NoError(t, s.cmd.Process.Kill())
	require.Error(t, s.cmd.Wait())
	s = serve()
	fetch(300)
	s.interrupt(t)
	s = serve()
	fetch(1)
	require.NoError(t, input.Close())
	require.NoError(t, client.Wait())
	s.await(t, "a client left: peer closed the connection")

	beyond := command(t, "kvcache", "get", address)
	beyond.Stdin = strings.NewReader(fmt.Sprintln(1, count))
	wantFailure(t, beyond, "out of range")
	s.interrupt(t)
}
