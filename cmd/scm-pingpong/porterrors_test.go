package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestErrorCountersAreToldFromTraffic(t *testing.T) {
	device.Pure(t)
	for names, want := range map[string]bool{
		"duplicate_request out_of_seq_request rcvd_rnr_err completer_retry_err link_downed out_of_buffer local_ack_timeout_err " +
			"req_cqe_error roce_adp_retrans req_transport_retries_exceeded port_rcv_errors link_error_recovery " +
			"port_xmit_discards VL15_dropped": true,
		"sent_pkts ack_deferred rdma_sends rx_write_requests port_xmit_wait port_rcv_data np_cnp_sent": false,
	} {
		for name := range strings.FieldsSeq(names) {
			assert.Equal(t, want, errorCounter.MatchString(name), name)
		}
	}
	now := portErrors{"b": 7, "a": 3, "same": 2, "reset": 0, "unread before": 9}
	assert.Equal(t, "a +2, b +7", now.since(portErrors{"a": 1, "b": 0, "same": 2, "reset": 4}).String())
}

func TestARunThatRetriedReportsThePortsErrors(t *testing.T) {
	device.OnlyRXE(t, "it reads soft-RoCE's counters")
	device.OneKernel(t, "it is about the command")
	device.CheckLeaks(t)
	for format, want := range map[string]string{"": `\nport errors: .*rcvd_rnr_err \+\d+`, "--json ": `"port_errors":{[^}]*"rcvd_rnr_err":\d+`} {
		ctx, host := cmtest.Context(t), cmtest.SCM.NewHost(t)
		before := readPortErrors(host.Adapter)
		client := embed(t, format+"-n 1 "+host.Address)
		req, err := host.Listener.Next(ctx)
		require.NoError(t, err)
		ep, err := req.Accept(ctx, nil, &rc.Config{UserReceives: true}) // and it posts none
		require.NoError(t, err)
		cmtest.Eventually(t, "the send is refused", func() bool { return readPortErrors(host.Adapter).since(before)["rcvd_rnr_err"] > 0 })
		require.NoError(t, ep.Close())
		assert.Regexp(t, want, client.exits(exitFailure).stdout.String())
	}
}
