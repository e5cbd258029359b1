package sys

import (
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// AskRDMANetlink sends a request to NETLINK_RDMA. One without attributes is a dump.
func AskRDMANetlink(command int, attrs NetlinkAttrs) ([]NetlinkAttrs, error) {
	req := nl.NewNetlinkRequest(command, 0)
	if len(attrs) == 0 {
		req.Flags |= unix.NLM_F_DUMP
	}
	for id, value := range attrs {
		req.AddData(nl.NewRtAttr(int(id), value))
	}
	messages, err := req.Execute(unix.NETLINK_RDMA, 0)
	if err != nil {
		return nil, err
	}
	return ParseNetlink(messages)
}

// ParseNetlinkList splits a nested attribute that is a list of nested entries.
func ParseNetlinkList(list []byte) ([]NetlinkAttrs, error) {
	entries, err := nl.ParseRouteAttr(list)
	if err != nil {
		return nil, err
	}
	values := make([][]byte, len(entries))
	for i := range entries {
		values[i] = entries[i].Value
	}
	return ParseNetlink(values)
}

// ParseNetlink splits messages into their attributes.
func ParseNetlink(messages [][]byte) ([]NetlinkAttrs, error) {
	replies := make([]NetlinkAttrs, len(messages))
	for i, message := range messages {
		parsed, err := nl.ParseRouteAttr(message)
		if err != nil {
			return nil, err
		}
		replies[i] = NetlinkAttrs{}
		for _, attr := range parsed {
			replies[i][attr.Attr.Type&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER)] = attr.Value
		}
	}
	return replies, nil
}
