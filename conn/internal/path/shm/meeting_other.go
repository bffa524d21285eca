//go:build !linux

package shm

import (
	"context"
	"errors"
)

var errDeclined = errors.ErrUnsupported

type meeting struct {
	file []byte
	bell bell
}

type bell int

func host(*offer, []int) (func(context.Context) (meeting, error), error) { return nil, errDeclined }
func visit(context.Context, *offer, []int) (meeting, error)              { return meeting{}, errDeclined }
func decline(*offer)                                                     {}

func (meeting) close()                  {}
func (bell) ring()                      {}
func (bell) drain() (rung, hungUp bool) { return false, true }
func (bell) hangUp()                    {}
