// Package compat holds the working tree to the release that package release names: the
// programs of its manual, its exported API, its programs' flags and its wire formats. A
// break passes only where CHANGELOG.md names it. The tests need the build tag compat, and
// git history.
package compat
