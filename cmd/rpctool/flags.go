package main

import (
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
)

// jsonFlag gives cmd the flag --json.
func jsonFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print the result as JSON")
}

// tosFlag gives cmd the flag --tos, which stores its value in tos.
func tosFlag(cmd *cobra.Command, tos *uint8) {
	const usage = "send with the type-of-service byte `N`, which is DSCP times 4, such as 104 for DSCP 26"
	cmd.Flags().Func("tos", usage, func(text string) (err error) {
		*tos, err = parseTOS(text)
		return err
	})
}

// parseTOS reads a decimal or hexadecimal byte. A leading zero doesn't mean octal.
func parseTOS(text string) (uint8, error) {
	base := 10
	digits, isHex := strings.CutPrefix(strings.ToLower(text), "0x")
	if isHex {
		base = 16
	}
	tos, err := strconv.ParseUint(digits, base, 8)
	if err != nil {
		return 0, errors.New("the type of service is a number from 0 to 255, such as 104 or 0x68")
	}
	return uint8(tos), nil
}
