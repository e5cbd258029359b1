package adapter

import (
	"fmt"
	"os"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
)

// CheckPrepared refuses an endpoint that is not of this adapter.
func (b *Base) CheckPrepared(p *rc.Prepared) error {
	if p == nil || p.Device() != b.Device || p.Port() != b.Port {
		return fmt.Errorf("the endpoint was not prepared on this adapter's PD and port: %w", os.ErrInvalid)
	}
	return nil
}

// CheckUD refuses an endpoint that is not of this adapter.
func (b *Base) CheckUD(u *ud.Endpoint) error {
	if u == nil || u.Device() != b.Device {
		return fmt.Errorf("the UD endpoint is not from this adapter's NewUD: %w", os.ErrInvalid)
	}
	return nil
}

// CheckPrivateData refuses more than a manager can carry.
func CheckPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%d bytes of private data, and the limit is %d: %w", len(data), limit, os.ErrInvalid)
	}
	return nil
}

// CheckAnswer refuses an answer that does not suit its request.
func CheckAnswer(request, answer cr.QPType, privateData []byte, limit int) error {
	if answer != request {
		return fmt.Errorf("the request is for %v, not %v; see IsUD: %w", request, answer, os.ErrInvalid)
	}
	return CheckPrivateData(privateData, limit)
}
