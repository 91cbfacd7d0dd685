package scram

import (
	"crypto/subtle"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// maxIterations keeps a server from tying up a core for more than a few seconds.
const maxIterations = 10_000_000

// Client is one exchange with a server.
type Client struct {
	// Keys returns the keys for the salt and the iteration count that the server names.
	Keys func(salt string, iterations int) (Keys, error)
	// Binding is the channel binding data of the connection; nil does without.
	Binding []byte

	channel   []byte
	nonce     string
	signature key // what the server must show
}

// First chooses among the server's mechanisms and returns the client-first-message.
func (c *Client) First(offered []string) (mechanism, message string, err error) {
	mechanism, header := Mechanism, "n,,"
	switch {
	case c.Binding != nil && slices.Contains(offered, MechanismPlus):
		mechanism, header = MechanismPlus, bindingHeader
	case !slices.Contains(offered, Mechanism):
		return "", "", fmt.Errorf("none of the server's SASL mechanisms %q is supported", offered)
	case c.Binding != nil:
		header = "y,," // lets the server notice that its offer was tampered with
	}
	c.channel, c.nonce = []byte(header), newNonce()
	if mechanism == MechanismPlus {
		c.channel = append(c.channel, c.Binding...)
	}
	return mechanism, header + c.bare(), nil
}

func (c *Client) bare() string { return "n=,r=" + c.nonce }

// Final answers the server-first-message.
func (c *Client) Final(message string) (string, error) {
	nonce, rest, hasNonce := cutAttribute(message, "r")
	salt, rest, hasSalt := cutAttribute(rest, "s")
	count, _, hasCount := cutAttribute(rest, "i")
	var named Verifier
	switch {
	case !hasNonce || !hasSalt || !hasCount || !named.setParameters(count, salt):
		return "", errors.New("malformed SCRAM server-first-message")
	case !strings.HasPrefix(nonce, c.nonce) || nonce == c.nonce:
		return "", errors.New("the server's SCRAM nonce does not extend ours")
	case named.Iterations > maxIterations:
		return "", fmt.Errorf("the server asks for %d SCRAM iterations; the limit is %d", named.Iterations, maxIterations)
	}
	keys, err := c.Keys(named.Salt, named.Iterations)
	if err != nil {
		return "", err
	}
	signed := "c=" + encode(c.channel) + ",r=" + nonce
	transcript := c.bare() + "," + message + "," + signed
	c.signature = sign(keys.ServerKey, transcript)
	proof := xor(keys.ClientKey, sign(keys.StoredKey, transcript))
	return signed + ",p=" + encode(proof[:]), nil
}

// Verify checks, by the server-final-message, that the server has the verifier.
func (c *Client) Verify(message string) error {
	encoded, _, found := cutAttribute(message, "v")
	var signature key
	if !found || !decodeKey(&signature, encoded) || c.signature == (key{}) || subtle.ConstantTimeCompare(signature[:], c.signature[:]) != 1 {
		return errors.New("the server's SCRAM signature is wrong")
	}
	return nil
}
