package jobqueue

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/robfig/cron/v3"
)

func TestCronAgreesWithAnotherImplementation(t *testing.T) {
	f := newFixture(t)
	random := rand.New(rand.NewPCG(1, 2))
	field := func(low, high int) string {
		a := low + random.IntN(high-low+1)
		b := a + random.IntN(high-a+1)
		step := 2 + random.IntN(9)
		return []string{"*", "*", fmt.Sprint(a), fmt.Sprintf("%d,%d", b, a), fmt.Sprintf("%d-%d", a, b),
			fmt.Sprintf("*/%d", step), fmt.Sprintf("%d-%d/%d", a, b, step)}[random.IntN(7)]
	}
	specs := []string{"@hourly", "@daily", "@weekly", "@monthly", "@yearly", "0 9 * JAN-mar mon-fri", "0 0 29 2 *", "5/20 * * * *"}
	for range 300 {
		specs = append(specs, strings.Join([]string{field(0, 59), field(0, 23), field(1, 28), field(1, 12), field(0, 6)}, " "))
	}
	for i, spec := range specs {
		zone := []string{"UTC", "Asia/Kathmandu"}[i%2]
		other, err := cron.ParseStandard("CRON_TZ=" + zone + " " + spec)
		f.OK(err)
		after := time.Unix(1_900_000_000+random.Int64N(1e8), 0)
		var got time.Time
		f.OK(f.pool.QueryRow(t.Context(), "SELECT pgherald._cron_next($1, $2, $3)", spec, zone, after).Scan(&got))
		if want := other.Next(after); !got.Equal(want) {
			t.Errorf("%q in %s after %s: got %s, want %s", spec, zone, after, got, want)
		}
	}
}

func TestCronAcrossClockChanges(t *testing.T) {
	f := newFixture(t)
	for _, c := range [][3]string{ // in UTC; Berlin skips 02:00 to 03:00 on 31 March and repeats it on 27 October
		{"30 2 * * *", "2024-03-30 12:00", "2024-03-31 01:30"},
		{"30 2 * * *", "2024-03-31 01:30", "2024-04-01 00:30"},
		{"30 2 * * *", "2024-10-26 12:00", "2024-10-27 01:30"},
		{"30 2 * * *", "2024-10-27 01:30", "2024-10-28 01:30"},
		{"30 * * * *", "2024-10-26 23:30", "2024-10-27 00:30"},
		{"30 * * * *", "2024-10-27 00:30", "2024-10-27 01:30"},
		{"0 12 * * sat-sun", "2024-10-26 12:00", "2024-10-27 11:00"},
		{"0 12 * * 7", "2024-10-21 12:00", "2024-10-27 11:00"},
		{"@every 20m", "2024-10-27 00:41", "2024-10-27 01:00"},
	} {
		f.Expect(c[2]+":00", "SELECT pgherald._cron_next($1, 'Europe/Berlin', ($2 || '+00')::timestamptz) AT TIME ZONE 'UTC'", c[0], c[1])
	}
	for spec, message := range map[string]string{
		"* * * *": "five fields", "60 * * * *": "the minute in cron", "* * * foo *": "the month in cron", "*/0 * * * *": "the minute",
		"* 5-2 * * *": "the hour", "1,,2 * * * *": "the minute", "0 0 30 2 *": "a date that occurs", "@every 1 ms": "the period in cron",
	} {
		f.Refuses("22023", message, "SELECT pgherald.schedule('p', $1, 'q', 'k')", spec)
	}
	f.Refuses("22023", "time zone", "SELECT pgherald.schedule('p', '@every 1s', 'q', 'k', time_zone => 'Mars')")
}

func TestAPeriodicJobFiresOnceHoweverManySchedulersTick(t *testing.T) {
	f := newFixture(t)
	ctx := t.Context()
	yearly := Periodic{Name: "p", Cron: "@yearly", Job: Spec{Queue: "q", Kind: "k"}}
	_, err := Schedule(ctx, f.pool, yearly)
	f.OK(err)
	f.Exec("UPDATE pgherald._schedules SET next_at = next_at - interval '3 years'")
	_, err = Schedule(ctx, f.pool, yearly) // a process that starts must not skip what is due
	f.OK(err)
	first := f.begin("")
	_, err = first.Exec(ctx, "SELECT pgherald._tick()")
	f.OK(err)
	f.Exec("SELECT pgherald._tick()")
	f.OK(first.Commit(ctx))
	f.Exec("SELECT pgherald._tick()")
	f.Expect("1", "SELECT count(*) FROM pgherald.jobs")

	for range 3 {
		f.background(newScheduler(f.dsn).Run)
		_, err = Schedule(ctx, f.pool, Periodic{Name: "p", Cron: "@every 1s", Job: Spec{Queue: "q", Kind: "often"}})
		f.OK(err)
	}
	f.Await("true", "SELECT count(*) >= 2 FROM pgherald.jobs WHERE kind = 'often'")
	if found, err := Unschedule(ctx, f.pool, "p"); !found || err != nil {
		t.Fatal(found, err)
	}
	f.Expect("true", "SELECT count(*) = count(DISTINCT run_at) FROM pgherald._jobs WHERE kind = 'often'")
	f.Expect("0", "SELECT count(*) FROM pgherald.schedules")
}

func TestEveryFollowsTheCalendarOfItsZone(t *testing.T) {
	f := newFixture(t)
	for _, c := range [][3]string{ // in UTC
		{"@every 1 month", "2024-02-10 00:00", "2024-02-29 23:00"},
		{"@every 1 month", "2024-02-29 23:00", "2024-03-31 22:00"},
		{"@every 3 months", "2090-04-02 00:00", "2090-06-30 22:00"},
		{"@every 1 year", "2024-06-01 00:00", "2024-12-31 23:00"},
		{"@every 1 day", "2024-03-30 23:00", "2024-03-31 22:00"},
		{"@every 1 week", "2024-10-21 12:00", "2024-10-27 23:00"},
		{"@every 24 hours", "2024-03-30 23:00", "2024-03-31 23:00"},
	} {
		f.Expect(c[2]+":00", "SELECT pgherald._cron_next($1, 'Europe/Berlin', ($2 || '+00')::timestamptz) AT TIME ZONE 'UTC'", c[0], c[1])
	}
	f.Refuses("22023", "no negative part", "SELECT pgherald.schedule('p', '@every 1 month -29 days', 'q', 'k')")
}

func TestBackslashSettingsChangeNoSchedule(t *testing.T) {
	t.Parallel()
	f := fixtureAt(t, emptyFixture(t).dsn+"&standard_conforming_strings=off").migrated()
	f.Expect("true", "SELECT pgherald.schedule('p', '*/5  *	* * *', 'q', 'k') <= now() + '6 minutes'")
}

func TestTheSchedulerDoesNotPauseWhileSchedulesAreDue(t *testing.T) {
	f := newFixture(t)
	f.Exec(`SELECT pgherald.schedule(i::text, '@every 1 year', 'q', 'k', tenant => 't', meta => '{"a": 1}') FROM generate_series(1, 2100) i`)
	f.Exec("UPDATE pgherald._schedules SET next_at = now()")
	for range 2 {
		f.Expect("true", "SELECT pgherald._tick() <= '0'")
	}
	f.Exec("SELECT pgherald._tick()")
	f.Expect("2100", `SELECT count(*) FROM pgherald.jobs WHERE tenant = 't' AND meta = '{"a": 1}'`)
}

func TestAZoneMeansWhatItSaysOrIsRefused(t *testing.T) {
	f := newFixture(t)
	const call = "SELECT to_char(pgherald.schedule('s', '0 7 1 7 *', 'q', 'k', time_zone => $1) AT TIME ZONE 'UTC', 'HH24:MI')"
	for zone, want := range map[string]string{"Europe/Berlin": "05:00", "CET": "05:00", "met": "05:00", "EET": "04:00", "WET": "06:00", "CEST": "05:00",
		"Etc/GMT-2": "05:00", "CET-1CEST,M3.5.0,M10.5.0/3": "05:00", "+00:00": "07:00", "UTC+0": "07:00"} {
		f.Expect(want, call, zone)
	}
	for _, zone := range []string{"+02:00", "-5", "UTC+2", "GMT-03:30", "Europe/Berlin2"} {
		f.Refuses("22023", "hours west of Greenwich", call, zone)
	}
	f.Refuses("22023", "not recognized", call, "Europe/Berlim")
}

func TestAScheduleWithAnUnknownZoneHoldsUpNoOther(t *testing.T) {
	f := newFixture(t)
	australia := fixtureAt(t, f.dsn+"&timezone_abbreviations=Australia")
	australia.Exec("SELECT pgherald.schedule('bad', '@yearly', 'q', 'bad', time_zone => 'WST'), pgherald.schedule('good', '@yearly', 'q', 'good')")
	const kindsSQL = "SELECT string_agg(kind, ' ' ORDER BY id) FROM pgherald.jobs"
	const errorsSQL = "SELECT string_agg(name || ': ' || error, ' ') FROM pgherald.schedules"
	f.Exec("UPDATE pgherald._schedules SET next_at = now(); SELECT pgherald._tick()")
	f.Expect("good", kindsSQL)
	f.Expect(`bad: time zone "WST" not recognized`, errorsSQL)
	australia.Exec("SELECT pgherald._fire_schedules(next_at) FROM pgherald.schedules WHERE name = 'bad'")
	f.Expect("true", "SELECT count(*) = 1 FROM pgherald.jobs WHERE kind = 'bad'")
	f.Expect("NULL", errorsSQL)
}
