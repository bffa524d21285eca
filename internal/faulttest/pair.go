package faulttest

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// PortAddresses implements [verbs.Pairer]. A stack that cannot pair has none.
func (s *Stack) PortAddresses() []verbs.PortAddress {
	pairer, ok := s.inner.(verbs.Pairer)
	if !ok {
		return nil
	}
	return pairer.PortAddresses()
}

// NewPairedID implements [verbs.Pairer].
func (s *Stack) NewPairedID(local verbs.PortAddress) (verbs.PairedID, error) {
	pairer, ok := s.inner.(verbs.Pairer)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	err := s.setUp("NewID", nil)
	if err != nil {
		return nil, err
	}
	inner, err := pairer.NewPairedID(local)
	if err != nil {
		return nil, err
	}
	return pairedID{s.wrapID(&pairedAsID{PairedID: inner}, verbs.Reliable), inner}, nil
}

// pairedAsID lets the wrapper of an ID hold a paired one, whose methods hide the nil ID's.
type pairedAsID struct {
	verbs.PairedID
	missingID
}

type missingID struct{ verbs.ID }

type pairedID struct {
	*id
	inner verbs.PairedID
}

func (i pairedID) ConnectQP(params verbs.PairedParams, done func(error)) {
	i.trySlowly("Connect", func(result func(error)) { i.inner.ConnectQP(params, result) }, done)
}
