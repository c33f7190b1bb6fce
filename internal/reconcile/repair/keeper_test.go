package repair

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAFightBacksOffAndEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		k := NewKeeper(slog.New(slog.NewTextHandler(&log, nil)))
		for end := time.Now().Add(10 * time.Minute); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
			k.Allows(Route, "fought over")
		}
		repairs := k.Counts()[Route]
		if lines := strings.Count(log.String(), "\n"); repairs < 40 || repairs > 45 || lines != fightLength || len(k.Warnings()) != 1 {
			t.Errorf("%d repairs, %d lines of log, and the warnings %q", repairs, lines, k.Warnings())
		}
		if !k.Allows(Sysctl, "fought over") || !k.Allows(Route, "another") {
			t.Error("the fight holds other things too")
		}
		time.Sleep(longestRest + calm + time.Second)
		first, second := k.Allows(Route, "fought over"), k.Allows(Route, "fought over")
		if !first || !second || len(k.Warnings()) > 0 {
			t.Errorf("after a calm: %q", k.Warnings())
		}
	})
}

func TestRareRepairsAreNoFightAndAPauseEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := NewKeeper(slog.New(slog.DiscardHandler))
		for range 10 * fightLength {
			time.Sleep(quickly + time.Second)
			if !k.Allows(Rules, "twill") {
				t.Fatal("held")
			}
		}
		k.Pause(time.Hour)
		for _, want := range []bool{true, false} {
			time.Sleep(40 * time.Minute)
			if held := !k.Allows(File, "any"); held != want || (len(k.Warnings()) > 0) != want {
				t.Errorf("held: %t, want %t; %q", held, want, k.Warnings())
			}
		}
	})
}
