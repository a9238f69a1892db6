package bootstrap

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/plait-comm/plait/internal/sys/sockopt"
)

// A hello opens a connection in each direction. It counts only once its sender
// has signed both hellos with the ID.
type hello struct {
	Nonce   [16]byte
	Contact contact
	Ranks   uint16
}

// A handshake proves to both ends of a connection that the other knows the ID, which
// it does not send, and on a Unix socket that it has the same user. The dialer proves
// it first, so the listener's proof also says that the dialer was admitted.
type handshake struct {
	job   Job
	own   contact
	user  int
	admit func(contact) bool // nil for the dialer
	// sought is whom a dialer wants, if it knows. That rank may be suspended, and so has no
	// time limit. If it has left, its port may be another's.
	sought *contact
}

var errStranger = errors.New("another program answers at its port")

// run returns the other end's hello.
func (h handshake) run(ctx context.Context, conn net.Conn) (hello, error) {
	switch conn := conn.(type) {
	case *net.UnixConn:
		user, err := peerUser(conn)
		if err != nil {
			return hello{}, err
		}
		if user != h.user {
			return hello{}, fmt.Errorf("the other end belongs to user %d, not %d", user, h.user)
		}
	case *net.TCPConn:
		if err := sockopt.KeepAlive(conn, sockopt.Silence); err != nil {
			return hello{}, err
		}
		if h.sought == nil {
			var done context.CancelFunc
			ctx, done = context.WithTimeout(ctx, sockopt.Silence)
			defer done()
		}
	}
	// An end that has sent its proof may be a peer to the other, which would take it for dead if it only closed.
	// So it gets time to finish, and can then say why it leaves.
	var proving atomic.Bool
	limited := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(limited)
		deadline := time.Now()
		if proving.Load() {
			deadline = deadline.Add(announceGrace)
		}
		_ = conn.SetDeadline(deadline)
	})
	theirs, err := h.exchange(conn, func() error {
		proving.Store(true)
		return ctx.Err()
	})
	if stop() {
		return theirs, err
	}
	if <-limited; err != nil {
		return hello{}, ctx.Err()
	}
	return theirs, conn.SetDeadline(time.Time{})
}

// exchange sends its proof only if mayProve returns nil.
func (h handshake) exchange(conn io.ReadWriter, mayProve func() error) (theirs hello, err error) {
	prove := func(proof []byte) error {
		err := mayProve()
		if err == nil {
			_, err = conn.Write(proof)
		}
		return err
	}
	ours := hello{Contact: h.own, Ranks: uint16(h.job.Ranks)}
	rand.Read(ours.Nonce[:])
	if err := binary.Write(conn, binary.LittleEndian, ours); err != nil {
		return theirs, err
	}
	if err := binary.Read(conn, binary.LittleEndian, &theirs); err != nil {
		return theirs, err
	}
	if h.sought != nil && theirs.Contact.Mesh != h.sought.Mesh {
		return theirs, errStranger
	}
	if theirs.Contact.Rank >= theirs.Ranks || theirs.Ranks > MaxJobRanks {
		return theirs, errors.New("the other end sent a malformed hello")
	}
	if h.admit == nil {
		if err := prove(h.proof("dialer", ours, theirs)); err != nil {
			return theirs, err
		}
		return theirs, expectProof(conn, h.proof("listener", ours, theirs))
	}
	if err := expectProof(conn, h.proof("dialer", theirs, ours)); err != nil {
		return theirs, err
	}
	if !h.admit(theirs.Contact) {
		return theirs, fmt.Errorf("rank %d is not expected", theirs.Contact.Rank)
	}
	return theirs, prove(h.proof("listener", theirs, ours))
}

// proof covers the role, so that neither end can echo the other's.
func (h handshake) proof(role string, dialer, listener hello) []byte {
	hellos, _ := binary.Append(nil, binary.LittleEndian, []hello{dialer, listener}) // cannot fail for a type of fixed size
	return h.job.ID.sign(role, hellos)
}

func expectProof(r io.Reader, want []byte) error {
	got := make([]byte, sha256.Size)
	if _, err := io.ReadFull(r, got); err != nil {
		return err
	}
	if !hmac.Equal(got, want) {
		return errors.New("the other end does not know the job's ID")
	}
	return nil
}
