// Package style holds the checks of the repository's code that no linter makes.
package style
