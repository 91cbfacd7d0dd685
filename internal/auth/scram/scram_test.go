package scram_test

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	peer "github.com/xdg-go/scram"

	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var keys = must(scram.Derive("pencil", "some salt", 4096))

func withKeys(binding []byte) *scram.Client {
	return &scram.Client{Binding: binding, Keys: func(string, int) (scram.Keys, error) { return keys, nil }}
}

func endPoint(data []byte) peer.ChannelBinding {
	return peer.ChannelBinding{Type: peer.ChannelBindingTLSServerEndpoint, Data: data}
}

func TestServerAgainstAnIndependentClient(t *testing.T) {
	ours, other := []byte("our certificate"), []byte("another certificate")
	for _, c := range []struct {
		name, password string
		server, client []byte
		want           string
	}{
		{"plain", "pencil", nil, nil, ""},
		{"binding declined", "pencil", ours, nil, ""},
		{"bound", "pencil", ours, ours, ""},
		{"wrong password", "pen", nil, nil, scram.ErrProof.Error()},
		{"bound to another certificate", "pencil", ours, other, "SCRAM channel binding check failed (SQLSTATE 28000)"},
	} {
		t.Run(c.name, func(t *testing.T) {
			client := must(peer.SHA256.NewClient("user", c.password, ""))
			talk, mechanism := client.NewConversation(), scram.Mechanism
			if c.client != nil {
				talk, mechanism = client.NewConversationWithChannelBinding(endPoint(c.client)), scram.MechanismPlus
			}
			server := scram.Server{Verifier: keys.Verifier, Binding: c.server}
			if err := server.Select(mechanism); err != nil {
				t.Fatal(err)
			}
			final, recovered, err := server.Final(must(talk.Step(must(server.First(must(talk.Step("")))))))
			if c.want != "" {
				if err == nil || !strings.HasSuffix(err.Error(), c.want) || recovered != (scram.Keys{}) {
					t.Fatalf("got %v, want %s", err, c.want)
				}
				return
			}
			if must(talk.Step(must(final, err))); !talk.Valid() || recovered != keys {
				t.Fatal("the client rejects the server, or the keys were not recovered")
			}
		})
	}
}

func TestClientAgainstAnIndependentServer(t *testing.T) {
	stored := must(must(peer.SHA256.NewClient("", "pencil", "")).GetStoredCredentialsWithError(peer.KeyFactors{Salt: "some salt", Iters: 4096}))
	server := must(peer.SHA256.NewServer(func(string) (peer.StoredCredentials, error) { return stored, nil }))
	for _, binding := range [][]byte{nil, []byte("certificate")} {
		talk, want := server.NewConversation(), scram.Mechanism
		if binding != nil {
			talk, want = server.NewConversationWithChannelBindingRequired(endPoint(binding)), scram.MechanismPlus
		}
		client := withKeys(binding)
		mechanism, first, err := client.First([]string{scram.Mechanism, scram.MechanismPlus})
		final := must(talk.Step(must(client.Final(must(talk.Step(must(first, err)))))))
		if err := client.Verify(final); err != nil || !talk.Valid() || mechanism != want {
			t.Errorf("%s: %v", mechanism, err)
		}
	}
}

func TestAStrippedOfferOfChannelBindingIsNoticed(t *testing.T) {
	binding := []byte("certificate")
	_, first, _ := withKeys(binding).First([]string{scram.Mechanism})
	if _, err := (&scram.Server{Binding: binding}).First(first); err == nil || !strings.Contains(err.Error(), "negotiation error") {
		t.Fatal(err)
	}
}

func TestAProofCannotBeReplayed(t *testing.T) {
	client, server, second := withKeys(nil), scram.Server{Verifier: keys.Verifier}, scram.Server{Verifier: keys.Verifier}
	_, first, _ := client.First(server.Mechanisms())
	proof := must(client.Final(must(server.First(first))))
	must(second.First(first))
	if _, _, err := second.Final(proof); err == nil || !strings.Contains(err.Error(), "invalid SCRAM response") {
		t.Fatal(err)
	}
}

func TestClientRejectsAFalseServer(t *testing.T) {
	client := withKeys(nil)
	if _, _, err := client.First([]string{"OAUTHBEARER"}); err == nil {
		t.Error("an unknown mechanism was chosen")
	}
	_, first, _ := client.First([]string{scram.Mechanism})
	nonce := strings.TrimPrefix(first, "n,,n=,")
	for _, message := range []string{"", nonce + ",s=YQ==,i=1", "r=other,s=YQ==,i=1", nonce + "x,s=,i=1", nonce + "x,s=YQ==,i=0", nonce + "x,s=YQ==,i=2000000000"} {
		if _, err := client.Final(message); err == nil {
			t.Errorf("accepted %q", message)
		}
	}
	zeros := "v=" + strings.Repeat("A", 43) + "="
	if client.Verify(zeros) == nil {
		t.Error("accepted a signature before the proof")
	}
	must(client.Final(nonce + "x,s=YQ==,i=1"))
	if client.Verify(zeros) == nil || client.Verify("e=other-error") == nil {
		t.Error("accepted a wrong signature")
	}
}

func TestPasswordsAreNormalisedAsPostgresDoes(t *testing.T) {
	conn := pgtest.Connect(t, pgtest.Shared(t).DSN("postgres"))
	must(conn.Exec(t.Context(), "CREATE ROLE normalised"))
	defer func() { must(conn.Exec(t.Context(), "DROP ROLE normalised")) }()
	for _, password := range []string{
		"ascii only", "tab\there", "pa\u0308ss", "I\u00adX", "\u2168", "a\u00a0b", "a\u200bb", "a\u1806b", "\u00ad", "\u00aa\u0007",
		"\u00aa\U0001F600", "\u0627\u00aa", "\u0627\u00ad1\u0628", "a\u0340", "\u1d2c", "\ufb01\ufe0f",
	} {
		must(conn.Exec(t.Context(), fmt.Sprintf("ALTER ROLE normalised PASSWORD '%s'", password)))
		var text string
		if err := conn.QueryRow(t.Context(), "SELECT rolpassword FROM pg_authid WHERE rolname = 'normalised'").Scan(&text); err != nil {
			t.Fatal(err)
		}
		verifier := must(scram.ParseVerifier(text))
		if must(scram.Derive(password, verifier.Salt, verifier.Iterations)).Verifier != verifier {
			t.Errorf("%+q has another verifier in Postgres", password)
		}
	}
}

func TestBindingFollowsTheSignaturesHash(t *testing.T) {
	for algorithm, size := range map[x509.SignatureAlgorithm]int{
		x509.SHA1WithRSA: 32, x509.SHA256WithRSA: 32, x509.ECDSAWithSHA384: 48, x509.SHA512WithRSAPSS: 64, x509.PureEd25519: 0,
	} {
		got, sum := scram.Binding(&x509.Certificate{SignatureAlgorithm: algorithm, Raw: []byte("der")}), sha256.Sum256([]byte("der"))
		if len(got) != size || size == len(sum) && !bytes.Equal(got, sum[:]) {
			t.Errorf("%v: %x", algorithm, got)
		}
	}
}

// In the final message, @ stands for the nonce, which a fuzzer cannot guess.
func FuzzServer(f *testing.F) {
	proof := ",p=" + strings.Repeat("A", 43) + "="
	f.Add(false, "n,,n=,r=abc", "c=biws,r=@"+proof)
	f.Add(true, "p=tls-server-end-point,,n=,r=abc,x=y", "c=cD10bHMtc2VydmVyLWVuZC1wb2ludCwsYg==,r=@,x=y"+proof)
	f.Fuzz(func(t *testing.T, bound bool, first, final string) {
		server := scram.Server{Verifier: keys.Verifier}
		if bound {
			server.Binding = []byte("b")
		}
		_ = server.Select(server.Mechanisms()[0])
		reply, err := server.First(first)
		if err == nil {
			nonce, _, _ := strings.Cut(reply[2:], ",")
			_, _, err = server.Final(strings.Replace(final, "@", nonce, 1))
		}
		if _, told := errors.AsType[*pgconn.PgError](err); !told && !errors.Is(err, scram.ErrProof) {
			t.Fatalf("without the password: %v", err)
		}
	})
}

func FuzzClient(f *testing.F) {
	f.Add("r=@x,s=YQ==,i=4096", "v="+strings.Repeat("A", 43)+"=")
	f.Fuzz(func(t *testing.T, first, final string) {
		client := withKeys(nil)
		_, hello, _ := client.First([]string{scram.Mechanism})
		_, _ = client.Final(strings.Replace(first, "@", strings.TrimPrefix(hello, "n,,n=,r="), 1))
		if client.Verify(final) == nil {
			t.Fatal("accepted a server without the verifier")
		}
	})
}

func FuzzParseVerifier(f *testing.F) {
	key := strings.Repeat("A", 43) + "="
	f.Add("SCRAM-SHA-256$4096:YQ==$" + key + ":" + key)
	f.Fuzz(func(t *testing.T, text string) {
		if v, err := scram.ParseVerifier(text); (err == nil) != (v.Iterations > 0 && v.Salt != "") {
			t.Fatalf("%+v, %v", v, err)
		}
	})
}
