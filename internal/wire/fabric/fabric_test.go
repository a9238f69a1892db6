package fabric

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/sys/libfabric"
	"github.com/plait-comm/plait/internal/testenv"
	"github.com/plait-comm/plait/internal/wire"
	"github.com/plait-comm/plait/internal/wire/wiretest"
)

var (
	// Other packages' tests dial free ports of 127.0.0.1, and libfabric 1.17 leaks a stranger's socket.
	loopback = Choice{Provider: "tcp", Address: netip.MustParseAddr("127.0.0.77")}
	quiet    = wire.Config{Log: slog.New(slog.DiscardHandler)}
	// brief is for the variants of a provider that has had the full suite.
	brief = []wiretest.Option{wiretest.Largest(maxPiece + 3), wiretest.Rounds(20)}
)

func TestMain(m *testing.M) {
	// By default ofi_rxm clears tens of megabytes for each endpoint, and asks for a longer
	// completion queue than soft-RoCE has.
	os.Setenv("FI_OFI_RXM_BUFFER_SIZE", "256")
	os.Setenv("FI_UNIVERSE_SIZE", "16")
	// With a cache, as a user may ask for, memory that is mapped again could get old pages.
	os.Setenv("FI_MR_CACHE_MAX_COUNT", "1024")
	// It then looks for closed connections while messages are unread, as it otherwise does only by chance.
	os.Setenv("FI_OFI_RXM_CQ_EQ_FAIRNESS", "1")
	m.Run()
}

func (s settings) opener(t testing.TB, choice Choice) wiretest.Open {
	if _, err := libfabric.Load(libfabric.Name); err != nil {
		testenv.Missing(t, "fabric", err.Error())
	}
	return func(config wire.Config) (wire.Endpoint, error) { return s.open(config, choice) }
}

func inside(r *wiretest.Rank) *endpoint { return r.Endpoint.(*endpoint) }

func flushed() wire.Request { return wire.Request{Op: wire.Flush} }

func memoryOf(bytes []byte) wire.Memory {
	return wire.Memory{At: unsafe.Pointer(&bytes[0]), Size: len(bytes)}
}

func mentions(t *testing.T, err error, kind error, words ...string) {
	t.Helper()
	wiretest.Expect(t, err, kind)
	for _, word := range words {
		if !strings.Contains(fmt.Sprint(err), word) {
			t.Errorf("%q is not in: %v", word, err)
		}
	}
}

func TestTCP(t *testing.T) {
	open := defaults().opener(t, loopback)
	if e := inside(wiretest.NewRank(t, open, 8)); !e.ordered || e.deaf || e.Close() != nil {
		t.Errorf("%s is to be ordered and to have a descriptor", e.nic)
	}
	if testing.Short() {
		wiretest.Run(t, open, brief...)
	} else {
		wiretest.Run(t, open, wiretest.Rounds(60))
	}
}

func TestTCPWithoutItsOrder(t *testing.T) {
	if testing.Short() {
		t.Skip("the strict provider has no order either")
	}
	s := defaults()
	s.order = 0
	wiretest.Run(t, s.opener(t, loopback), brief...)
}

// In libfabric 1.17 this provider's descriptor stays readable. Later it took the name tcp.
func TestNetProviderComesToRest(t *testing.T) {
	if lib, err := libfabric.Load(libfabric.Name); err == nil && lib.Version >= libfabric.WithCUDAOption {
		t.Skip("the library has no such provider")
	}
	open := defaults().opener(t, Choice{Provider: "net", Address: loopback.Address})
	a, b := wiretest.NewRank(t, open, 8), wiretest.NewRank(t, open, 8)
	wiretest.Must(t, a.Connect(b, 1).Sender(0).Do(flushed()))
	e := inside(b)
	wiretest.Eventually(t, "the goroutine sleeps", func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		return e.sleeper.nap != 0 && e.clock-e.worked > linger
	})
}

// MPI's packages bring a newer library than distributions have.
func TestLibraryOfMPI(t *testing.T) {
	mpirun, err := exec.LookPath("mpirun")
	dir := filepath.Join(filepath.Dir(mpirun), "../lib")
	if err == nil {
		_, err = os.Stat(filepath.Join(dir, libfabric.Name))
	}
	if err != nil {
		testenv.Missing(t, "mpi", err.Error())
	}
	t.Parallel()
	again := exec.CommandContext(t.Context(), os.Args[0], "-test.short", "-test.run=^Test(TCP|Choice|KilledPeer|StoppedPeer)$")
	// With only loopback, its tcp provider first offers an address format that 1.x lacks.
	again.Env = append(os.Environ(), "LD_LIBRARY_PATH="+dir, "FI_TCP_IFACE=lo", "PLAIT_TEST_REQUIRE=fabric")
	if out, err := again.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestVerbs(t *testing.T) {
	devices, _ := os.ReadDir("/sys/class/infiniband")
	if len(devices) == 0 {
		testenv.Missing(t, "verbs", "no RDMA device")
	}
	// The address is not the device's, which has its own.
	open := defaults().opener(t, Choice{Provider: "verbs", Domain: devices[0].Name(), Address: loopback.Address})
	wiretest.Run(t, open, wiretest.Slow)

	t.Run("by address", func(t *testing.T) {
		last := inside(wiretest.NewRank(t, defaults().opener(t, Choice{Domain: devices[len(devices)-1].Name()}), 8)).offer
		got := inside(wiretest.NewRank(t, defaults().opener(t, Choice{Address: last.Address}), 8)).offer
		if !last.Address.IsValid() || got.Address != last.Address || got.Domain != last.Domain {
			t.Errorf("got %s at %v, want %s at %v", got.Domain, got.Address, last.Domain, last.Address)
		}
	})

	t.Run("a peer that vanishes with messages unread", func(t *testing.T) {
		rank := wiretest.NewRank(t, open, 8)
		greet := func() *endpoint {
			peer := wiretest.NewRank(t, open, 8)
			wiretest.Must(t, peer.Connect(rank, 1).Sender(0).Do(flushed()))
			return inside(peer)
		}
		e := greet()
		inside(rank).mu.Lock()
		e.mu.Lock()
		for _, c := range e.conns {
			for range 80 { // more than the provider reads at once
				c.tell(message{kind: nudge})
			}
			e.await(func() bool { return len(c.outbox) == 0 && c.inFlight == 0 })
		}
		e.fail(e.fault("test", fault.ErrClosed, errors.New("it vanishes")))
		e.unlock()
		time.Sleep(200 * time.Millisecond) // for word of that to arrive
		inside(rank).mu.Unlock()
		greet()
	})

	t.Run("memory that is mapped again", func(t *testing.T) {
		a, b := wiretest.NewRank(t, open, 4096), wiretest.NewRank(t, open, 4096)
		wiretest.Must(t, b.Region.Close())
		_, err := unix.MmapPtr(-1, 0, memoryOf(b.Memory).At, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
		wiretest.Must(t, err)
		region, err := b.Register(memoryOf(b.Memory))
		wiretest.Must(t, err)
		a.Memory[0], b.Key = 7, region.Key()
		route := a.Connect(b, 1)
		if wiretest.Must(t, route.Sender(0).Do(route.Move(wire.Put, 0, 0, 8), flushed())); b.Memory[0] != 7 {
			t.Error("the put went to the old pages")
		}
	})
}

func TestChoice(t *testing.T) {
	for _, choice := range []Choice{
		loopback,
		{Provider: "tcp", Domain: "lo", Address: netip.MustParseAddr("::ffff:127.0.0.1")},
		{Domain: "lo", Address: netip.MustParseAddr("127.0.0.1")},
	} {
		e := inside(wiretest.NewRank(t, defaults().opener(t, choice), 8))
		if bound := netip.AddrFrom4([4]byte(e.name[4:])); bound != choice.Address.Unmap() || e.offer.Address != bound {
			t.Errorf("%+v is bound to %v", choice, bound)
		}
	}
	wiretest.CheckLeaks(t)
	_, err := Open(quiet, Choice{Provider: "tcp", Address: netip.MustParseAddr("203.0.113.1")}) // not this host's
	mentions(t, err, fault.ErrUnavailable, "fi_", "tcp", "libfabric ")
	_, err = Open(quiet, Choice{Provider: "none"})
	mentions(t, err, fault.ErrUnavailable, "fi_getinfo", `"none"`, "libfabric ", "fi_info")
	_, err = Open(quiet, Choice{Provider: "tcp", Domain: "l"})
	mentions(t, err, fault.ErrUnavailable, `"l"`, "lo (tcp")
	_, err = settings{library: "libnone.so"}.open(quiet, loopback)
	mentions(t, err, fault.ErrUnavailable, "libnone.so", "install")
}

func TestBadRequests(t *testing.T) {
	open := defaults().opener(t, loopback)
	a, b := wiretest.NewRank(t, open, 64), wiretest.NewRank(t, open, 64)
	closed, err := a.Register(memoryOf(a.Memory))
	wiretest.Must(t, err)
	wiretest.Must(t, closed.Close())
	spoilers := []func(*wire.Request){
		func(r *wire.Request) { r.Op = 0 },
		func(r *wire.Request) { r.Op = wire.Update }, // of no kind, which only the peer checks
		func(r *wire.Request) { r.Size = -1 },
		func(r *wire.Request) { r.Local = unsafe.Pointer(&a.Memory[60]) },
		func(r *wire.Request) { r.Region = closed },
		func(r *wire.Request) { r.Region, r.Local = b.Region, memoryOf(b.Memory).At },
	}
	route := a.Connect(b, len(spoilers))
	for i, spoil := range spoilers {
		a.Memory[i] = 1
		bad := route.Move(wire.Put, 16, 16, 8)
		spoil(&bad)
		wiretest.Expect(t, route.Sender(i).Do(route.Move(wire.Put, i, i, 1), bad, flushed()), fault.ErrInvalid)
		if b.Memory[i] != 1 {
			t.Errorf("the put before bad request %d did not land", i)
		}
	}
}

func FuzzOpening(f *testing.F) {
	ours := opening{Magic: magic, AddressFormat: 2, Provider: [64]byte{'x'}}
	f.Add(ours.encode())
	f.Add(opening{Magic: magic}.encode())
	f.Fuzz(func(t *testing.T, encoded []byte) {
		peer, kind, err := ours.decodePeer(encoded)
		if err == nil && (string(peer.encode()) != string(encoded) || peer.Provider != ours.Provider || peer.AddressFormat != ours.AddressFormat) {
			t.Errorf("took %x", encoded)
		} else if err != nil && !errors.Is(kind, fault.ErrInvalid) && !errors.Is(kind, fault.ErrMismatch) {
			t.Errorf("%v is of kind %v", err, kind)
		}
	})
}

// No messages make either end of a link panic, or write outside a region.
func FuzzMessages(f *testing.F) {
	for k := greeting; k <= refusal; k++ {
		m := message{kind: k, body: body{token: 1, base: 8, size: 2, key: 9}}
		f.Add(unsafe.Slice((*byte)(unsafe.Pointer(&m)), messageSize))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		var words [3]uint64
		e := &endpoint{config: wire.Config{Update: func(word *uint64, _ device.Update) uint64 { *word = 1; return 0 }}}
		e.words.Add(wire.Key{Base: 8, Token: 1}, wire.Memory{At: unsafe.Pointer(&words[1]), Size: 8})
		near, far := e.newLink(1), e.newFarEnd()
		near.leases[1], far.leases[1] = &lease{token: 1}, true
		for ; len(stream) >= messageSize; stream = stream[messageSize:] {
			var m message
			copy(unsafe.Slice((*byte)(unsafe.Pointer(&m)), messageSize), stream)
			near.receive(&m)
			far.receive(&m)
		}
		if words[0]|words[2] != 0 || near.channels[0].done != 0 {
			t.Errorf("the words are %d, and %d of no requests are done", words, near.channels[0].done)
		}
	})
}

func BenchmarkTCP(b *testing.B) { wiretest.Bench(b, defaults().opener(b, loopback)) }
