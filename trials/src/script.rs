//! The model's commands and permissions in real terms, and real files in the model's.

use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_runtime::api::{Change, Patch, Permissions};
use coppice_runtime::effect::Hook;
use rustix::fs::FileType;

use crate::model::{Asked, Command, Files, State};

/// No command removes these, so a rule about one holds at every step.
pub const FOLDERS: [&str; 3] = ["a", "b", "c"];

const PRINT_STATE: &str = r#"shopt -s globstar; set -- $(jobs -pr); echo "${memory:-0} $#"
for path in **; do
    if [[ -L $path ]]; then echo "$path link:$(readlink "$path")"
    elif [[ -d $path ]]; then echo "$path folder"
    elif read -r text <"$path"; [[ -x $path ]]; then echo "$path program:$text"
    else echo "$path file:$text"; fi
done"#;

/// A command as shell text, which ends by printing the state that it leaves.
pub fn of(command: &Command) -> String {
    let clear_way = |path: &str| format!("mkdir -p {} && {{ [[ ! -L {path} ]] || rm {path}; }}", parent(path));
    let work = match command {
        Command::Look => ":".to_owned(),
        Command::Write { path, text } => format!("{} && echo {text} >{path}", clear_way(path)),
        Command::Spill { path } => format!("{} && echo ${{memory:-0}} >{path}", clear_way(path)),
        Command::Link { path, target } => format!("{} && ln -sf {target} {path}", clear_way(path)),
        Command::Chmod { path, executable } => {
            format!("[[ -f {path} ]] && chmod {} {path}", if *executable { 755 } else { 644 })
        }
        Command::Remove { path } => format!("rm -rf {path}"),
        Command::Move { path, target } => format!("rm -rf {target} && [[ -e {path} ]] && mv {path} {target}"),
        Command::Ask => "read -r memory".to_owned(),
        // Without the pids that an interactive shell announces.
        Command::Spawn => "[[ $(jobs -pr | wc -l) == 2 ]] || { sleep 1000000 & } 2>/dev/null".to_owned(),
        Command::Reap => "{ kill -KILL $(jobs -p); wait; } 2>/dev/null".to_owned(),
    };
    format!(": verb-{};\n{work}\n{PRINT_STATE}", serde_json::json!(command)["verb"].as_str().expect("it is the tag"))
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

pub fn read_state(printed: &str) -> Result<State> {
    let mut lines = printed.lines().map(|line| line.split_once(' ').with_context(|| format!("it printed {printed:?}")));
    let (memory, jobs) = lines.next().context("it printed nothing")??;
    let files = lines.map(|line| line.map(|(path, node)| (path.to_owned(), node.to_owned()))).collect::<Result<_>>()?;
    Ok(State { files, memory: memory.parse()?, jobs: jobs.parse()? })
}

/// A step's files, from its difference to step 0, which has only the empty [`FOLDERS`].
pub fn read_files(changes: &[Change]) -> Result<Files> {
    let mut files = Files::from(FOLDERS.map(|name| (name.to_owned(), "folder".to_owned())));
    for change in changes {
        let (Some(mode), Some(Patch::Text { hunks, .. })) = (change.new_mode, &change.patch) else {
            bail!("{change:?} can't be the work of a command");
        };
        let hunks = hunks.to_string();
        let text = hunks.lines().find_map(|line| line.strip_prefix('+')).unwrap_or_default();
        let node = match FileType::from_raw_mode(mode) {
            FileType::Directory => "folder".to_owned(),
            FileType::Symlink => format!("link:{text}"),
            _ => format!("{}:{text}", if mode & 0o100 == 0 { "file" } else { "program" }),
        };
        let folders = std::iter::successors(Some(parent(&change.path)), |path| Some(parent(path)));
        files.extend(folders.take_while(|path| !path.is_empty()).map(|path| (path.to_owned(), "folder".to_owned())));
        files.insert(change.path.clone(), node);
    }
    Ok(files)
}

fn refusing(pattern: &str) -> Hook {
    Hook::new(format!("grep -q '{pattern}'; (($? == 1))"), "/")
}

pub fn gate(verb: &str) -> Hook {
    refusing(&format!("verb-{verb};"))
}

pub fn review(file: &str) -> Hook {
    refusing(&format!(r#""path":"[^"]*/{file}""#))
}

pub fn permissions(asked: &Asked, project: &Path) -> Permissions {
    let paths = |names: &[&str]| names.iter().map(|name| project.join(name).into()).collect();
    let mut permissions = Permissions::default();
    (permissions.read_only, permissions.writable) = (paths(&asked.read_only), paths(&asked.writable));
    permissions.gates = asked.gates.iter().copied().map(gate).collect();
    permissions.reviews = asked.reviews.iter().copied().map(review).collect();
    permissions
}
