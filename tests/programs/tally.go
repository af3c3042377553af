// Like tally.py. Goroutines that spin and allocate keep the scheduler's signals and the collector at work.
package main

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
)

var garbage atomic.Value

func main() {
	token, requests := make([]byte, 16), int64(0)
	rand.Read(token)
	panic(http.ListenAndServe("127.0.0.1:8000", http.HandlerFunc(func(out http.ResponseWriter, in *http.Request) {
		if in.URL.Path == "/" {
			fmt.Fprintf(out, "%x:%d", token, atomic.AddInt64(&requests, 1))
			return
		}
		// This asks the kernel through a netlink socket.
		if _, err := net.InterfaceAddrs(); err != nil {
			panic(err)
		}
		for i := 0; i < 200; i++ {
			garbage.Store(make([]byte, 1<<16))
		}
	})))
}
