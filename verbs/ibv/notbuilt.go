//go:build !(ibverbs && cgo && linux)

package ibv

import "github.com/rdmareactor/rdmareactor/verbs"

func (Provider) open(verbs.Host, verbs.Sink) (verbs.Stack, error) { return nil, ErrNotBuilt }

func (Provider) listDevices() ([]verbs.DeviceInfo, error) { return nil, noneUsable(ErrNotBuilt) }

func load() error { return ErrNotBuilt }
