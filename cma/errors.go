package cma

import (
	"errors"
	"fmt"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/rc"
)

var (
	errBacklog       = errors.New("too many requests wait for the listener")
	errOtherPort     = errors.New("the route leaves by another port")
	errNoListener    = fmt.Errorf("%w: nothing listens on that rdma_cm port", sys.ECONNREFUSED)
	errDeviceRemoved = fmt.Errorf("the RDMA device is being removed: %w", sys.ENODEV)
	errAddrChanged   = fmt.Errorf("the local address has moved to another port, as in a bond's failover: %w", sys.ENETRESET)
)

// InfiniBand's reasons for refusing a connection, and a UD look-up.
const (
	rejectNoListener    = 8
	rejectByApplication = 28

	lookupNoListener = 1
	lookupRejected   = 2
)

var rejectReasons = map[int32]string{
	1: "it has no queue pair to spare", 3: "it lacks resources", 4: "it timed out",
	5: "it does not support the request", 9: "it does not support the transport",
	10: "it still has a connection to our queue pair", 12: "it does not have that GID",
	26: "it cannot use the path's MTU", 27: "it serves too few reads at once",
}

// eventError explains an event that ends a handshake, a connection or a listener.
func eventError(event *abi.CMEvent) error {
	errno := sys.Errno(-event.Status)
	switch event.Type {
	case abi.CMAddrError:
		return addressError(errno)
	case abi.CMRouteError:
		return routeError(errno)
	case abi.CMConnectError:
		return fmt.Errorf("connect: %w", errno)
	case abi.CMMulticastError:
		return fmt.Errorf("the join failed: %w", errno)
	case abi.CMRejected:
		return rejectError(event.Status, event.Conn().Private.Bytes())
	case abi.CMUnreachable:
		return unreachableError(event)
	case abi.CMDeviceRemoval:
		// The kernel tells a device's clients in the reverse order of their loading. If
		// ib_uverbs was loaded later, it may wait for the adapter to close, and this never comes.
		return errDeviceRemoved
	case abi.CMAddrChange:
		return errAddrChanged
	}
	return fmt.Errorf("unexpected rdma_cm event %d, with status %d", event.Type, event.Status)
}

// answerError explains the failure of a step that follows the peer's. The kernel
// calls that invalid once the peer has withdrawn.
func answerError(err error) error {
	if err == sys.EINVAL {
		return record.ErrPeerLeft
	}
	return err
}

func routeError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("find the RDMA path: %w", err)
}

func addressError(err error) error {
	switch err {
	case nil:
		return nil
	case sys.ENODEV:
		return fmt.Errorf("the route leaves by an interface that has no RDMA device: %w", err)
	case sys.ETIMEDOUT:
		return fmt.Errorf("%w: the neighbour does not answer (%w)", sys.EHOSTUNREACH, err)
	}
	return fmt.Errorf("resolve the address: %w", err)
}

func rejectError(reason int32, privateData []byte) error {
	switch reason {
	case rejectNoListener:
		return errNoListener
	case rejectByApplication:
		return decodeRejection(privateData)
	}
	text := fmt.Sprintf("InfiniBand's reason %d", reason)
	if known := rejectReasons[reason]; known != "" {
		text = known + " (" + text + ")"
	}
	return &RejectError{ByManager: true, Reason: text}
}

// unreachableError also explains the refusal of a UD look-up, which the kernel
// reports with the same event.
func unreachableError(event *abi.CMEvent) error {
	switch {
	case event.Status == lookupNoListener:
		return errNoListener
	case event.Status == lookupRejected:
		return decodeRejection(event.UD.Private.Bytes())
	case event.Status > 0:
		return &RejectError{ByManager: true, Reason: fmt.Sprintf("InfiniBand's SIDR status %d", event.Status)}
	}
	return fmt.Errorf("%w: %w", rc.ErrUnreachable, sys.Errno(-event.Status))
}
