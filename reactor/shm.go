package reactor

import (
	"fmt"
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/engine"
)

// SharedMemory is the setting of [Config].SharedMemory.
type SharedMemory uint8

// The settings.
const (
	// SharedMemoryDefault is on where Config.Provider is [Any], the default, and off where
	// it names one provider.
	SharedMemoryDefault SharedMemory = iota
	SharedMemoryOn
	SharedMemoryOff
)

func (c *Config) sharedMemory() (engine.SharedMemory, error) {
	setting := engine.SharedMemory{On: c.SharedMemory == SharedMemoryOn, Users: slices.Clone(c.SharedMemoryUsers)}
	switch c.Provider.(type) {
	case nil, Any, *Any:
		setting.On = c.SharedMemory != SharedMemoryOff
	}
	if c.SharedMemory > SharedMemoryOff {
		return setting, fmt.Errorf("reactor: SharedMemory is %d; use SharedMemoryDefault, SharedMemoryOn or SharedMemoryOff", c.SharedMemory)
	}
	return setting, nil
}
