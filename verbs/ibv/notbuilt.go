//go:build !(ibverbs && cgo && linux)

package ibv

import "github.com/rdmareactor/rdmareactor/verbs"

func open(verbs.Host, verbs.Sink) (verbs.Stack, error) { return nil, noneUsable(ErrNotBuilt) }

func listDevices() ([]verbs.DeviceInfo, error) { return nil, noneUsable(ErrNotBuilt) }
