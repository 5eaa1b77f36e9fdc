package rpc

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/goverbs/goverbs/rpc/internal/configfile"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// LoadConfig reads the "msg" block of an application's configuration file, as
// [ParseConfig] does. Its errors name the file.
func LoadConfig(path string) (Config, error) {
	file, err := os.Open(path)
	if err != nil {
		return Config{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, configfile.MaxSize+1))
	if err != nil {
		return Config{}, err
	}
	cfg, problems := parseConfig(data)
	for i, problem := range problems {
		problems[i] = fmt.Errorf("%s: %w", wire.Printable(path), problem)
	}
	return cfg, errors.Join(problems...)
}

// ParseConfig reads the "msg" block from the text of an application's
// configuration file: a JSON object of up to 4 MiB, which may have comments and
// trailing commas. Other top-level keys are left alone, and settings that the
// block leaves out stay zero.
//
// Each unknown or repeated key, wrong type and senseless value is a
// [*ConfigError], wrapped with its line and joined by [errors.Join].
func ParseConfig(data []byte) (Config, error) {
	cfg, problems := parseConfig(data)
	return cfg, errors.Join(problems...)
}

func parseConfig(data []byte) (Config, []error) {
	return configfile.Parse(data, configfile.Schema[Config]{
		Defaults: Config{}.WithDefaults(),
		Check:    Config.problems,
		NewError: func(p configfile.Problem) error { return &ConfigError{Key: p.Key, Problem: p.Text} },
	})
}
