package network

import (
	"sync/atomic"
	"time"
)

// This file says when a wait for a peer ends. Without Config.Lose, that is after the timeout.
//
// With it, other ranks go on waiting meanwhile, and would in the end lose this one. So the timeout runs from when
// the peer was given what it has not taken, and several that stop together do not take a timeout each.

// grace is how long a rank that is wanted may hold up a sender in any case, and one that is not may take nothing.
func (n *Network) grace() time.Duration { return min(n.Timeout/16, time.Second) }

// A wait on a line looks so many times in a grace.
const looksInGrace = 8

// IsStuck reports whether to lose a rank that has held up a sender, and taken nothing, for some times.
func (n *Network) IsStuck(rank int, held, idle time.Duration) bool {
	if idle < n.grace() {
		return false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return idle > n.Timeout && held > n.grace() || n.peer(rank).unwanted > 0
}

// Unwant adds 1 or -1 to the number of those who go without a rank. While there are any, it gets only the grace.
func (n *Network) Unwant(rank, change int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.peer(rank).unwanted += change
}

// A stopwatch is safe for concurrent use, and reads 0 unless it runs.
type stopwatch struct{ started atomic.Int64 }

var epoch = time.Now()

func (s *stopwatch) start() { s.started.Store(int64(time.Since(epoch)) | 1) }
func (s *stopwatch) stop()  { s.started.Store(0) }

func (s *stopwatch) read() time.Duration {
	if started := s.started.Load(); started != 0 {
		return time.Since(epoch) - time.Duration(started)
	}
	return 0
}

// beginWait and endWait bound a wait on the line.
func (l *line) beginWait() {
	if l.net.Lose == nil {
		l.deadline.Reset(l.net.Timeout)
		return
	}
	l.held.start()
	l.deadline.Reset(l.net.grace() / looksInGrace)
}

func (l *line) endWait() {
	l.held.stop()
	l.deadline.Stop()
}

// expire is the function of the line's deadline.
func (l *line) expire() {
	switch n, held := l.net, l.held.read(); {
	case n.Lose == nil || held != 0 && n.IsStuck(l.Rank, held, l.sincePost.read()):
		l.timedOut.Store(true)
		l.cut()
	case held != 0:
		l.deadline.Reset(n.grace() / looksInGrace)
	}
}
