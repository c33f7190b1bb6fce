package server

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"twill/internal/control/cluster"
	"twill/internal/node/statefile"
)

// ErrNoSeat reports a machine that is not a server.
var ErrNoSeat = errors.New("this machine is not a server; `twill init` or `twill join --server` makes it one")

// ErrRunning reports that another process holds the server's folder.
var ErrRunning = errors.New("a twill server is running on this machine; stop it first")

var seatFormat = statefile.Format[cluster.Seat]{Version: 1}

const storePrefix = "store-"

// A Disk is a server's part of a state folder. Each seat has its own folder in it, so that writing
// one file moves the server from one store to another.
type Disk string

// In returns the server's part of a state folder.
func In(stateDir string) Disk { return Disk(filepath.Join(stateDir, "server")) }

func (d Disk) path(names ...string) string { return filepath.Join(string(d), filepath.Join(names...)) }

func (d Disk) of(seat cluster.Seat, name string) string {
	return d.path(storePrefix+filepath.Base(seat.ID), name)
}

// Seat returns the server's seat.
func (d Disk) Seat() (cluster.Seat, error) {
	seat, err := seatFormat.Load(d.path("seat.json"))
	if errors.Is(err, fs.ErrNotExist) {
		err = ErrNoSeat
	}
	return seat, err
}

// Take makes a seat the server's from its next start. A first server starts with a backup's content.
func (d Disk) Take(seat cluster.Seat, content *cluster.Backup) error {
	if err := os.MkdirAll(d.of(seat, ""), 0o700); err != nil {
		return err
	}
	if content != nil {
		if err := cluster.BackupFormat.Save(d.seed(seat), *content); err != nil {
			return err
		}
	}
	return seatFormat.Save(d.path("seat.json"), seat)
}

func (d Disk) seed(seat cluster.Seat) string { return d.of(seat, "seed.json") }

func (d Disk) data(seat cluster.Seat) string { return d.of(seat, "etcd") }

// dropUnplanted deletes a store whose seed is still there, and which has so served no one. An etcd that
// is killed between making its log and writing its first entry knows no member, and never elects one.
func (d Disk) dropUnplanted(seat cluster.Seat) error {
	if !statefile.Exists(d.seed(seat)) {
		return nil
	}
	return os.RemoveAll(d.data(seat))
}

// dropOtherStores deletes the data of earlier seats.
func (d Disk) dropOtherStores(seat cluster.Seat) error {
	entries, err := os.ReadDir(string(d))
	for _, entry := range entries {
		if path := d.path(entry.Name()); strings.HasPrefix(entry.Name(), storePrefix) && path != d.of(seat, "") {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	return err
}

// lock keeps other servers off the folder until the file is closed.
func (d Disk) lock() (*os.File, error) {
	dir, err := os.Open(string(d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNoSeat
	} else if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = dir.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, ErrRunning
		}
		return nil, fmt.Errorf("lock %s: %w", d, err)
	}
	return dir, nil
}

// Running reports whether a server is using the folder.
func (d Disk) Running() bool {
	lock, err := d.lock()
	if err == nil {
		_ = lock.Close()
	}
	return errors.Is(err, ErrRunning)
}

// Erase deletes the store and the authorities' keys.
func (d Disk) Erase() error {
	if d.Running() {
		return ErrRunning
	}
	if err := statefile.Remove(d.path("seat.json")); err != nil {
		return err
	}
	return os.RemoveAll(string(d))
}
