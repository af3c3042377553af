//! What the command line has beyond its arguments: groups and examples in `--help`, and completion in a shell.

use std::ffi::OsString;
use std::io;

use anyhow::{Context, Result};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command, CommandFactory, FromArgMatches};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate};
use coppice_runtime::{Client, Home, api};

use crate::arguments::Arguments;
use crate::render::style::HEADING;

/// The variable that a shell's completion script sets when it calls coppice.
const VARIABLE: &str = "COPPICE_COMPLETE";

const GROUPS: [(&str, &str); 8] = [
    ("Every day", "run status undo redo allow diff apply attach ls"),
    ("Look into a run", "log show cat view watch ps policy"),
    ("Go back, and try again", "fork rollback replay say wait pause resume discard"),
    ("Work in a branch yourself", "new exec shell port sync checkout merge transcript"),
    ("Meta-agents", "supervise explore bisect optimize rollout vet evolve team jobs export release"),
    ("The built-in agent", "agent sessions harness feedback"),
    ("Other machines and programs", "push pull images mcp serve schema"),
    ("Setup and upkeep", "demo doctor profiles config gc thin verify daemon completions"),
];

const AFTERWORD: &str = "`coppice run -- claude` runs your agent, and `coppice COMMAND --help` has examples.
A revision (REV) is NAME for a branch as it is now, NAME@N for its step N, NAME@/WORDS for the step
before the prompt with those words, or a commit id. Where only one branch could be meant, leave its name out.
The store is $COPPICE_HOME, by default ~/.local/share/coppice.";

fn with_groups(command: Command) -> Command {
    let heading = HEADING.underline();
    let line = |name: &str| {
        let about = command.find_subcommand(name).and_then(Command::get_about).map(ToString::to_string);
        format!("  {HEADING}{name:12}{HEADING:#}{}\n", about.unwrap_or_default())
    };
    let group = |(title, names): (&str, &str)| {
        format!("{heading}{title}:{heading:#}\n{}\n", String::from_iter(names.split(' ').map(line)))
    };
    let groups = GROUPS.map(group).concat();
    command.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{groups}{heading}Options:{heading:#}\n{{options}}\n\n{AFTERWORD}\n"
    ))
}

/// The command line. In `exec main ps --user me`, all that follows the program is its own, though `exec` has such an option too.
fn words() -> Vec<OsString> {
    let mut words = Vec::from_iter(std::env::args_os());
    if let Some(program) = program_of_exec(&words) {
        words.insert(program, "--".into());
    }
    words
}

/// The index of the word after `exec`'s branch, unless that is a whole command line or `--` precedes it.
fn program_of_exec(words: &[OsString]) -> Option<usize> {
    let mut words = words.iter().map(|word| word.as_encoded_bytes()).enumerate().skip(1);
    words.next().filter(|(_, command)| *command == b"exec")?;
    let mut has_branch = false;
    loop {
        match words.next()? {
            (_, b"--") => return None,
            // Each option of `exec` takes a value.
            (_, option @ [b'-', ..]) if !option.contains(&b'=') => drop(words.next()),
            (_, [b'-', ..]) => {}
            (index, word) if has_branch => return (!word.iter().any(u8::is_ascii_whitespace)).then_some(index),
            _ => has_branch = true,
        }
    }
}

fn with_examples(command: Command) -> Command {
    let is_own = |line: &&str| {
        let name = line.split_once("coppice ").and_then(|(_, rest)| rest.split(' ').next());
        name == Some(command.get_name())
    };
    let examples =
        String::from_iter(include_str!("examples.txt").lines().filter(is_own).map(|line| format!("\n  {line}")));
    command.after_help(format!("{0}Examples:{0:#}{examples}", HEADING.underline()))
}

/// Parses the command line, and exits if it is wrong.
pub fn parse() -> Arguments {
    // Only the named command gets its examples, since every run pays for what is built here.
    let is_named = |command: &Command| {
        let mut names = command.get_all_aliases().chain([command.get_name()]);
        names.any(|name| std::env::args_os().take(3).any(|word| word == name))
    };
    let mut command =
        Arguments::command().mut_subcommands(|each| if is_named(&each) { with_examples(each) } else { each });
    if std::env::args_os().nth(1).is_none_or(|first| command.find_subcommand(first).is_none()) {
        command = with_groups(command);
    }
    let parsed = command.try_get_matches_from_mut(words());
    parsed.and_then(|matches| Arguments::from_arg_matches(&matches)).unwrap_or_else(|mut error| {
        let named = std::env::args_os().nth(1).and_then(|name| command.find_subcommand(name));
        if error.kind() == ErrorKind::UnknownArgument
            && named.is_some_and(|named| named.get_arguments().any(Arg::is_last_set))
            && std::env::args_os().all(|word| word != "--")
        {
            let tip = "the agent's program and its arguments come last, after '--'";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error.exit()
    })
}

/// The names to complete. A press of Tab must make no store, and has nowhere to report an error.
fn branch_names() -> Vec<CompletionCandidate> {
    let list = || {
        let home = Home::from_env().ok().filter(|home| home.path().is_dir())?;
        Client::new(home, std::env::current_exe().ok()?).call(&api::ListBranches::new()).ok()
    };
    list().into_iter().flatten().map(|branch| CompletionCandidate::new(branch.name)).collect()
}

fn with_branch_names(command: Command) -> Command {
    // A revision to pull is another store's, and a watch starts from a cursor.
    let skipped = match command.get_name() {
        "pull" => "rev",
        "watch" => "from",
        _ => "",
    };
    let offer = |argument: Arg| match argument.get_id().as_str() {
        id @ ("branch" | "branches" | "rev" | "revs" | "from" | "into" | "session" | "names") if id != skipped => {
            argument.add(ArgValueCandidates::new(branch_names))
        }
        _ => argument,
    };
    command.mut_args(offer).mut_subcommands(with_branch_names)
}

/// If a shell is asking for completions, prints them and exits.
pub fn complete_if_asked() {
    let whole = || {
        let mut command = Arguments::command();
        command.build();
        with_branch_names(command)
    };
    CompleteEnv::with_factory(whole).var(VARIABLE).complete();
}

pub fn print_completions(shell: &str) -> Result<()> {
    let shells = Shells::builtins();
    let shell = shells.completer(shell).with_context(|| format!("there are no completions for {shell}"))?;
    Ok(shell.write_registration(VARIABLE, "coppice", "coppice", "coppice", &mut io::stdout())?)
}
