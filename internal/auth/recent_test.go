package auth

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestALookUpIsTrustedOnlyWhileLoginsAreFrequentAndAgree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r recent
		q := question{user: "u"}
		trustedAfter := func(count int, gap time.Duration, password string) bool {
			for range count {
				time.Sleep(gap)
				r.keep(q, 1, time.Second, entry{role: "open", password: password, seen: time.Now()})
			}
			found, trusted := r.recall(q, 1, time.Second)
			return trusted && found.password == password
		}
		if trustedAfter(100, 3*time.Second, "a") || !trustedAfter(busyAfter, time.Millisecond, "a") || !trustedAfter(1, time.Second, "a") {
			t.Error("the rate of logins does not decide")
		}
		if _, trusted := r.recall(q, 2, time.Second); trusted {
			t.Error("it outlives the server")
		}
		time.Sleep(time.Second)
		if trustedAfter(0, 0, "a") || trustedAfter(1, 0, "b") || trustedAfter(2, time.Millisecond, "b") {
			t.Error("it outlives its life, or a change")
		}
	})
}
