package conversation

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgproto3/v2"
)

// ending is what a client does after it has queued a step's messages.
type ending int

const (
	keepQueued ending = iota
	sendOnly
	readReplies
)

// messages translates a step that consists of well-formed messages.
func (s step) messages() ([]pgproto3.FrontendMessage, ending, error) {
	type list = []pgproto3.FrontendMessage
	name := s.argument(0)
	switch s.verb {
	case "query":
		return list{&pgproto3.Query{String: s.text}}, readReplies, nil
	case "send":
		return list{&pgproto3.Query{String: s.text}}, sendOnly, nil
	case "query&":
		return list{&pgproto3.Query{String: s.text}}, keepQueued, nil
	case "extended":
		return list{&pgproto3.Parse{Query: s.text}, &pgproto3.Bind{}, &pgproto3.Describe{ObjectType: 'P'}, &pgproto3.Execute{}}, keepQueued, nil
	case "parse":
		parse := &pgproto3.Parse{Name: name, Query: s.text}
		for i := 1; i < len(s.arguments); i++ {
			oid, err := strconv.ParseUint(s.arguments[i], 10, 32)
			if err != nil {
				return nil, 0, err
			}
			parse.ParameterOIDs = append(parse.ParameterOIDs, uint32(oid))
		}
		return list{parse}, keepQueued, nil
	case "bind", "binary":
		return list{s.bind()}, keepQueued, nil
	case "execute":
		rows, err := strconv.ParseUint("0"+name, 10, 32)
		return list{&pgproto3.Execute{MaxRows: uint32(rows), Portal: s.argument(1)}}, keepQueued, err
	case "describe":
		return list{&pgproto3.Describe{ObjectType: 'S', Name: name}}, keepQueued, nil
	case "portal":
		return list{&pgproto3.Describe{ObjectType: 'P', Name: name}}, keepQueued, nil
	case "forget":
		return list{&pgproto3.Close{ObjectType: 'S', Name: name}}, keepQueued, nil
	case "unbind":
		return list{&pgproto3.Close{ObjectType: 'P', Name: name}}, keepQueued, nil
	case "sync":
		return list{&pgproto3.Sync{}}, readReplies, nil
	case "sync&":
		return list{&pgproto3.Sync{}}, keepQueued, nil
	case "flush":
		return list{&pgproto3.Flush{}}, readReplies, nil
	case "write":
		return nil, sendOnly, nil
	case "finish":
		return nil, readReplies, nil
	case "copy":
		return list{&pgproto3.CopyData{Data: []byte(s.text + "\n")}}, keepQueued, nil
	case "copydone":
		return list{&pgproto3.CopyDone{}}, readReplies, nil
	case "copydone&": // Postgres ignored the Sync sent during COPY; this one replaces it
		return list{&pgproto3.CopyDone{}, &pgproto3.Sync{}}, keepQueued, nil
	case "copyfail":
		return list{&pgproto3.CopyFail{Message: s.text}}, readReplies, nil
	}
	return nil, 0, fmt.Errorf("unknown step %q", s.verb)
}

func (s step) bind() *pgproto3.Bind {
	bind := &pgproto3.Bind{PreparedStatement: s.argument(0), DestinationPortal: s.argument(1)}
	if s.verb == "binary" {
		bind.ParameterFormatCodes, bind.ResultFormatCodes = []int16{1}, []int16{1}
	}
	if s.text == "" {
		return bind
	}
	for value := range strings.SplitSeq(s.text, ",") {
		if value == "<<null>>" {
			bind.Parameters = append(bind.Parameters, nil)
		} else {
			bind.Parameters = append(bind.Parameters, []byte(value))
		}
	}
	return bind
}
