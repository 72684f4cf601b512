package cli

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
)

// A usageError means that the command line is wrong.
type usageError struct{ command, problem string }

func (e *usageError) Error() string { return e.problem }

// flags holds one command's options and its help.
type flags struct {
	*flag.FlagSet
	stdout          io.Writer
	synopsis, about string
}

// newFlags starts the options of a command such as "protocol set". synopsis is
// what follows those words in the help.
func (c *console) newFlags(name, synopsis, about string) *flags {
	set := flag.NewFlagSet(name, flag.ContinueOnError)
	set.SetOutput(io.Discard)
	return &flags{FlagSet: set, stdout: c.stdout, synopsis: synopsis, about: about}
}

// name adds an option that may be left out but not empty, as an unset shell variable
// would make it.
func (f *flags) name(option, usage string) *string {
	var name string
	f.Func(option, usage, func(text string) error {
		if name = strings.TrimSpace(text); name == "" {
			return errors.New("it is empty")
		}
		return nil
	})
	return &name
}

// list adds an option that may be repeated.
func (f *flags) list(option, usage string) *[]string {
	var list []string
	f.Func(option, usage, func(text string) error {
		list = append(list, text)
		return nil
	})
	return &list
}

// unlimited is parse's most for a command that takes a list.
const unlimited = -1

// parse reads the options, wherever they stand before a "--", and returns the
// other arguments. The command returns its error as it is.
func (f *flags) parse(args []string, least, most int) ([]string, error) {
	var operands, literal []string
	if end := slices.Index(args, "--"); end >= 0 {
		args, literal = args[:end], args[end+1:]
	}
	for {
		if err := f.Parse(args); errors.Is(err, flag.ErrHelp) {
			f.printHelp()
			return nil, err
		} else if err != nil {
			return nil, f.usagef("%v", err)
		}
		if f.NArg() == 0 {
			break
		}
		operands, args = append(operands, f.Arg(0)), f.Args()[1:]
	}
	operands = append(operands, literal...)

	switch {
	case len(operands) < least:
		return nil, f.usagef("too few arguments; usage: %s", f.usageLine())
	case most != unlimited && len(operands) > most:
		return nil, f.usagef("unexpected argument %q; usage: %s", operands[most], f.usageLine())
	}
	return operands, nil
}

// usagef returns an error that exits with status 2 and points to the help.
func (f *flags) usagef(format string, args ...any) error {
	return &usageError{command: f.Name(), problem: fmt.Sprintf(format, args...)}
}

func (f *flags) usageLine() string {
	return strings.TrimSpace(commandLine(f.Name()) + " " + f.synopsis)
}

func (f *flags) printHelp() {
	fmt.Fprintf(f.stdout, "Usage: %s\n\n%s\n", f.usageLine(), strings.TrimSpace(f.about))
	var options strings.Builder
	f.SetOutput(&options)
	f.PrintDefaults()
	if options.Len() > 0 {
		fmt.Fprintf(f.stdout, "\nOptions:\n%s", options.String())
	}
}
