// Package profiles tests what real adapters demand of the library, and how it uses
// memory, on the simulated fabric and its clock.
package profiles
