//go:build !linux

package ring

import "errors"

type listeningSocket struct{ name socketName }

func (*Hub) listen() error                           { return errors.ErrUnsupported }
func (*Hub) stopListening()                          {}
func (*Hub) dial(socketName) (*channel, error)       { return nil, errors.ErrUnsupported }
func (*channel) sendPair(token, User) (*Pair, error) { return nil, errors.ErrUnsupported }
func (*channel) sendWake()                           {}
func (*channel) closeSocket()                        {}
func unmap([]byte)                                   {}
