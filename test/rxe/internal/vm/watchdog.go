package vm

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/test/rxe/internal/remote"
)

// An output is a file that shows whether a write to it is waiting, as one to a pager may.
type output struct {
	file    *os.File
	writing atomic.Bool
}

func (o *output) Write(data []byte) (int, error) {
	o.writing.Store(true)
	defer o.writing.Store(false)
	return o.file.Write(data)
}

// watch returns when the guest stops answering. Answers queue behind the program's output, so the
// guest is not to blame while that is held up.
func watch(ctx context.Context, guest *remote.Client, outputs ...*output) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(5 * time.Second):
		}
		err := ping(ctx, guest, silence)
		if err != nil && !slices.ContainsFunc(outputs, func(o *output) bool { return o.writing.Load() }) {
			return fmt.Errorf("the guest hangs: %w", err)
		}
	}
}
