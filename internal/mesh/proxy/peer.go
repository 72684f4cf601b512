package proxy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

var errPeerGone = errors.New("the caller closed its socket before its user could be checked; have it wait for an answer, or use a Unix socket")

// peerUID returns the user that owns the other end of a local connection.
func peerUID(conn *socket) (uid uint32, err error) {
	local, isTCP := conn.LocalAddr().(*net.TCPAddr)
	if !isTCP {
		peer, err := jsonsock.Peer(conn)
		if err != nil {
			return 0, err
		}
		return peer.Uid, nil
	}
	remote, _ := conn.RemoteAddr().(*net.TCPAddr)
	if uid, err = socketOwner(remote.AddrPort(), local.AddrPort()); err == nil && conn.wasReset() {
		err = errPeerGone // after a reset, another socket may have had the same ports
	}
	return uid, err
}

// These are the kernel's inet_diag_sockid, inet_diag_req_v2 and inet_diag_msg.
type (
	diagID struct {
		SourcePort, DestinationPort [2]byte
		Source, Destination         [16]byte
		Interface                   uint32
		Cookie                      uint64
	}
	diagRequest struct {
		Header                          unix.NlMsghdr
		Family, Protocol, Extensions, _ uint8
		States                          uint32
		ID                              diagID
	}
	diagReply struct {
		Header                        unix.NlMsghdr
		Family, State, Timer, Retries uint8
		ID                            diagID
		Expires, Unread, Unsent       uint32
		UID, Inode                    uint32
	}
)

// socketOwner asks the kernel for the TCP socket with exactly these two ends.
func socketOwner(source, destination netip.AddrPort) (uint32, error) {
	const noCookie = ^uint64(0)
	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: ^uint32(0), ID: diagID{Cookie: noCookie}}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if source.Addr().Unmap().Is4() {
		request.Family = unix.AF_INET
	}
	copy(request.ID.Source[:], source.Addr().Unmap().AsSlice())
	copy(request.ID.Destination[:], destination.Addr().Unmap().AsSlice())
	binary.BigEndian.PutUint16(request.ID.SourcePort[:], source.Port())
	binary.BigEndian.PutUint16(request.ID.DestinationPort[:], destination.Port())

	switch reply, err := askKernel(request); {
	case errors.Is(err, unix.ENOENT):
		return 0, fmt.Errorf("%w; if no caller gets through, load the kernel's tcp_diag module", errPeerGone)
	case err != nil:
		return 0, fmt.Errorf("ask the kernel who is calling: %w", err)
	// A closed socket has no inode and reads as root's, and a miss finds a listener.
	case reply.Inode == 0 || reply.State == unix.BPF_TCP_LISTEN || reply.ID.DestinationPort != request.ID.DestinationPort:
		return 0, errPeerGone
	default:
		return reply.UID, nil
	}
}

func askKernel(request diagRequest) (reply diagReply, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return reply, err
	}
	defer unix.Close(fd)
	buffer := make([]byte, 512)
	n, err := binary.Encode(buffer, binary.NativeEndian, request)
	if err == nil {
		_, err = unix.Write(fd, buffer[:n])
	}
	if err == nil {
		n, err = unix.Read(fd, buffer) // the kernel has answered within the write
	}
	if err != nil {
		return reply, err
	}
	if binary.NativeEndian.Uint16(buffer[4:]) == unix.NLMSG_ERROR {
		return reply, syscall.Errno(-int32(binary.NativeEndian.Uint32(buffer[unix.NLMSG_HDRLEN:])))
	}
	return reply, binary.Read(bytes.NewReader(buffer[:n]), binary.NativeEndian, &reply)
}
