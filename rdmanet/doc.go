// Package rdmanet has Listen and Dial as package net has them. Two ends that can
// reach each other by RDMA use it, and every other pairing uses plain TCP.
//
//	l, err := rdmanet.Listen("tcp", ":7000")
//	c, err := rdmanet.Dial("tcp", "db1:7000")
//
// A listener takes both the TCP port and the UDP port of its number. A dialer asks
// the UDP port whether RDMA is on offer, so no TCP connection carries a byte of this
// package's. The package builds on any system, and devices are open only while they
// are in use.
//
// RDMA traffic is neither encrypted nor authenticated, and the host's firewall does
// not see it. TLS works over either transport. docs/rdmanet.md has the details.
package rdmanet
