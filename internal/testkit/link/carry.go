package link

import (
	"bufio"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"time"
)

// Options let a test see or change the Postgres messages that pass.
type Options struct {
	// Requests and Replies get each message but the startup packet.
	Requests, Replies Filter
	// AroundCancel gets each cancel request. deliver returns when the server has dealt with it.
	AroundCancel func(deliver func())
	// Front ends the client's direct TLS, and Back begins another to the server. Without them the options above need plain text.
	Front, Back *tls.Config
}

// Filter returns what goes on in place of a message.
type Filter func(frame []byte) []byte

const (
	cancelRequestCode = 80877102
	chunkSize         = 32 << 10
)

func (l *Link) serve(c *connection) {
	defer l.locked(func() { delete(l.open, c) })
	client, server := c.client, c.server
	defer func() { _, _ = c.client.Close(), c.server.Close() }()
	if l.options.Front != nil {
		client, server = tls.Server(client, l.options.Front), tls.Client(server, l.options.Back)
	}
	fromClient, fromServer := bufio.NewReader(client), bufio.NewReader(server)
	deliver := func() {
		var replying sync.WaitGroup
		replying.Go(func() { l.carry(c, replies, client, chunks(fromServer, replies, l.options.Replies)) })
		l.carry(c, requests, server, chunks(fromClient, requests, l.options.Requests))
		replying.Wait()
	}
	if l.options.AroundCancel != nil && beginsWithCancel(fromClient) {
		l.options.AroundCancel(deliver)
		return
	}
	deliver()
}

func beginsWithCancel(in *bufio.Reader) bool {
	head, err := in.Peek(8)
	return err == nil && binary.BigEndian.Uint32(head[4:]) == cancelRequestCode
}

// carry serves one direction until its source ends.
func (l *Link) carry(c *connection, way direction, to net.Conn, next func() ([]byte, error)) {
	for {
		chunk, err := next()
		if len(chunk) > 0 && l.admit(c, way) {
			_, _ = to.Write(chunk) // the other direction sees a failure, after the peer's last words
		}
		if err != nil {
			break
		}
	}
	l.mu.Lock()
	dropping := l.dropping
	l.mu.Unlock()
	if !dropping {
		_ = to.Close()
	}
}

// admit waits while a chunk is to be held, and says whether it then goes on.
func (l *Link) admit(c *connection, way direction) bool {
	l.mu.Lock()
	dropping, hung, delay, healed := l.dropping, l.hung[c.target], l.delays[way], l.healed
	l.mu.Unlock()
	switch {
	case dropping:
		return false
	case hung:
		<-healed
	case delay > 0:
		select {
		case <-healed:
		case <-time.After(delay):
		}
	}
	return true
}

// chunks returns a function that reads what has arrived, through filter if there is one. A chunk is valid until the next call.
func chunks(in *bufio.Reader, way direction, filter Filter) func() ([]byte, error) {
	buffer := make([]byte, chunkSize)
	if filter == nil {
		return func() ([]byte, error) {
			n, err := in.Read(buffer)
			return buffer[:n], err
		}
	}
	typed := way == replies // a startup packet has no type
	return func() ([]byte, error) {
		chunk := buffer[:0]
		for {
			frame, err := readMessage(in, typed)
			if err != nil {
				return chunk, err
			}
			if typed {
				frame = filter(frame)
			}
			typed = true
			chunk = append(chunk, frame...)
			if in.Buffered() == 0 || len(chunk) >= in.Size() {
				return chunk, nil
			}
		}
	}
}

func readMessage(in *bufio.Reader, typed bool) ([]byte, error) {
	typeSize := 0
	if typed {
		typeSize = 1
	}
	header, err := in.Peek(typeSize + 4)
	if err != nil {
		return nil, err
	}
	frame := make([]byte, typeSize+int(binary.BigEndian.Uint32(header[typeSize:])))
	_, err = io.ReadFull(in, frame)
	return frame, err
}
