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
		repairs := 0
		k := NewKeeper(slog.New(slog.NewTextHandler(&log, nil)), func(Kind) { repairs++ })
		for end := time.Now().Add(10 * time.Minute); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
			if !k.Holds(Route) {
				k.Repaired(Route, "fought over")
			}
		}
		if lines := strings.Count(log.String(), "\n"); repairs < 40 || repairs > 45 || lines != fightLength || len(k.Warnings()) != 1 {
			t.Errorf("%d repairs, %d lines of log, and the warnings %q", repairs, lines, k.Warnings())
		}
		if k.Holds(Sysctl) || k.HoldsOne(Route, "another") {
			t.Error("the fight holds other things too")
		}
		time.Sleep(longestRest + calm + time.Second)
		if k.Repaired(Route, "fought over"); k.Holds(Route) || len(k.Warnings()) > 0 {
			t.Errorf("after a calm: %q", k.Warnings())
		}
	})
}

func TestRareRepairsAreNoFightAndAPauseEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := NewKeeper(slog.New(slog.DiscardHandler), func(Kind) {})
		for range 10 * fightLength {
			time.Sleep(quickly + time.Second)
			if k.Repaired(Rules, "twill"); k.Holds(Rules) {
				t.Fatal("held")
			}
		}
		k.Pause(time.Hour)
		for _, want := range []bool{true, false} {
			if time.Sleep(40 * time.Minute); k.Holds(File) != want || (len(k.Warnings()) > 0) != want {
				t.Errorf("held: %t, want %t; %q", k.Holds(File), want, k.Warnings())
			}
		}
	})
}
