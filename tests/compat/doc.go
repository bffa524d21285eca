// Package compat holds the working tree to the release that package release names:
// its wire formats and, with the build tag compat, its exported API and the
// examples' flags. Without git history the tests are skipped, unless the tag is set.
package compat
