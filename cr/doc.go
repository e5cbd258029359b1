// Package cr keeps connection records: it runs the TCP handshake of uDAPL's
// socket connection manager and retires what a connection leaves behind. It
// knows no verbs. Most programs want package scm, which turns the steps of
// this handshake into queue pair transitions.
//
// A [Poller] is one goroutine that watches every socket and timer. A dialer
// calls [Poller.Connect], readies its queue pair and calls [Record.Confirm]. A
// listener takes a [Record] from [Listener.Next], readies its queue pair and
// calls [Record.Accept] or [Record.Reject]. Slow work thus stays on the
// callers' goroutines and delays no other handshake.
//
// Every record ends the same way: it is marked [StateDestroy], and the poller
// closes its socket, runs what was attached to it exactly once, and drops it.
//
// A Poller, Listener or Record comes only from its constructor: its zero value is
// of no use.
//
// The handshake is neither authenticated nor encrypted.
package cr
