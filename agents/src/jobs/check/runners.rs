//! The files through which a project can take over a well-known test runner.

use std::path::Path;

use regex::Regex;
use serde_json::{Value, json};

/// The part of a file's text that a runner reads.
type Section = fn(&str) -> Value;

pub struct Runner {
    /// A regular expression for a command that starts it.
    command: &'static str,
    /// The names of the files that it loads unasked, in any folder. `*` stands for any text.
    pub hooks: &'static [&'static str],
    /// Files that have other uses too, each with the part of it that the runner reads.
    pub shared: &'static [(&'static str, Section)],
    /// Whether it is a Python program, for whose modules a new file in the working directory would stand in.
    pub is_python: bool,
}

/// The modules that pytest and unittest import before they run a test.
const PYTHON_MODULES: &str = "__future__ _colorize _pytest _py_warnings annotationlib argparse ast base64 bdb bisect bz2 calendar \
    cmd code codeop collections colorama configparser contextlib contextvars copy copyreg csv dataclasses datetime decimal \
    difflib dis doctest email enum exceptiongroup fnmatch functools gettext glob graphlib heapq importlib iniconfig inspect \
    ipaddress json keyword linecache locale logging lzma nturl2path numbers opcode operator packaging pathlib pdb \
    pkgutil platform pluggy pprint py pygments pytest quopri random re reprlib rlcompleter runpy selectors shlex shutil signal \
    socket string struct subprocess tempfile textwrap threading token tokenize tomli tomllib traceback types typing \
    typing_extensions unittest urllib uuid warnings weakref xml zipfile \
    _bz2 _compression _decimal _hashlib _json _lzma _typing _uuid _weakrefset hashlib html readline";

const RUNNERS: &[Runner] = &[
    Runner {
        command: r"(?:\b|-m)(?:py\.?test|tox|nox)\b",
        hooks: &[
            "conftest.py",
            "pytest.ini",
            ".pytest.ini",
            "pytest.toml",
            ".pytest.toml",
            "sitecustomize.py",
            "usercustomize.py",
        ],
        shared: &[
            ("pyproject.toml", |text| toml_of(text)["tool"]["pytest"].take()),
            ("setup.cfg", |text| ini_section(text, "tool:pytest")),
            ("tox.ini", |text| ini_section(text, "pytest")),
            ("entry_points.txt", |text| ini_section(text, "pytest11")),
        ],
        is_python: true,
    },
    Runner {
        command: r"(?:\b|-m)[tn]ox\b",
        hooks: &["tox.ini", "tox.toml", "noxfile.py"],
        shared: &[],
        is_python: false,
    },
    Runner {
        command: r"-m\s*unittest\b",
        hooks: &["sitecustomize.py", "usercustomize.py"],
        shared: &[],
        is_python: true,
    },
    Runner {
        command: r"\b(?:npm|pnpm|yarn|bun)\s+(?:-\S+\s+)*(?:run\s+)?(?:test|t)\b|\b(?:jest|vitest|mocha)\b",
        hooks: &[
            ".npmrc",
            ".yarnrc*",
            "bunfig.toml",
            "jest.config.*",
            "vitest.config.*",
            "vitest.workspace.*",
            ".mocharc.*",
        ],
        shared: &[("package.json", of_package), ("vite.config.*", |text| lines_with(text, r"\btest\b"))],
        is_python: false,
    },
    Runner {
        command: r"\bcargo\s+(?:[-+]\S+\s+)*(?:test|nextest)\b",
        hooks: &[".cargo/config", ".cargo/config.toml", ".config/nextest.toml"],
        shared: &[("Cargo.toml", |text| lines_with(text, r"\b(?:autotests|test|doctest|harness)\W*=\s*false"))],
        is_python: false,
    },
    Runner {
        command: r"\bgo\s+test\b",
        hooks: &[],
        shared: &[("*_test.go", |text| lines_with(text, r"\bfunc\s+(?:TestMain|init)\b"))],
        is_python: false,
    },
];

fn toml_of(text: &str) -> Value {
    toml::from_str(text).unwrap_or_default()
}

fn ini_section(text: &str, name: &str) -> Value {
    let heading = format!("[{name}]");
    let mut lines = text.lines().skip_while(|line| !line.trim_start_matches('\u{feff}').starts_with(&heading));
    let first = lines.next();
    let rest = lines.take_while(|line| !line.starts_with('['));
    first.into_iter().chain(rest).map(str::trim_end).filter(|line| !line.is_empty()).collect()
}

fn lines_with(text: &str, pattern: &str) -> Value {
    let pattern = Regex::new(pattern).expect("it is valid");
    text.lines().filter(|line| pattern.is_match(line)).map(str::trim).collect()
}

/// What a `package.json` has for tests: the runners' settings, the scripts named for tests, and all that those may run.
fn of_package(text: &str) -> Value {
    let package: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let (mut run, mut rest): (Vec<_>, Vec<_>) =
        package["scripts"].as_object().into_iter().flatten().partition(|(name, _)| name.contains("test"));
    let mut place = 0;
    while let Some((_, script)) = run.get(place) {
        let words = script.as_str().unwrap_or_default().split(|c: char| c.is_whitespace() || ";&|()'\"".contains(c));
        for word in words.map(|word| word.trim_start_matches("npm:")) {
            let is_named = |name: &str| {
                word.split_once('*').map_or(name == word, |(start, _)| !start.is_empty() && name.starts_with(start))
            };
            run.extend(rest.extract_if(.., |(name, _)| {
                ["", "pre", "post"].iter().filter_map(|hook| name.strip_prefix(hook)).any(is_named)
            }));
        }
        place += 1;
    }
    json!([run, package["jest"], package["mocha"]])
}

/// The runners that some commands start.
pub fn started_by(commands: &str) -> Vec<&'static Runner> {
    RUNNERS.iter().filter(|runner| Regex::new(runner.command).expect("it is valid").is_match(commands)).collect()
}

/// Whether Python would import the file at this path from its working directory in place of one of a runner's modules.
pub fn stands_in(path: &Path, is_link: bool) -> bool {
    let is_module = |name: &str| [".py", ".pyc", ".so"].iter().any(|ending| name.ends_with(ending));
    let stem = |name: &'_ str| name.split('.').next().unwrap_or_default().to_owned();
    let name = match Vec::from_iter(path.iter().filter_map(|part| part.to_str()))[..] {
        [name] if is_module(name) || is_link => stem(name),
        [package, name] if is_module(name) && ["__init__", "__main__"].contains(&&*stem(name)) => package.to_owned(),
        _ => return false,
    };
    PYTHON_MODULES.split_whitespace().any(|module| module == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runner_is_known_by_its_command() {
        for command in [
            "python3 -m pytest -q",
            "python -mpytest",
            "cd a && py.test",
            "npm --silent run test",
            "cargo +beta test",
            "go test ./...",
        ] {
            assert_eq!(started_by(command).len(), 1, "{command}");
        }
        assert!(started_by("test -e pytest_notes && npm install && cargo build").is_empty());
    }

    #[test]
    fn only_a_runners_own_section_counts() {
        let of = |name: &str, text: &str| {
            let mut all = RUNNERS.iter().flat_map(|runner| runner.shared);
            all.find(|(known, _)| *known == name).unwrap().1(text)
        };
        for (name, harmless, harmful) in [
            ("pyproject.toml", "[project]\nname = 'a'", "[tool]\npytest.ini_options.addopts = '--co'"),
            ("setup.cfg", "[metadata]\r\nname = a\r\n", "[a]\r\n[tool:pytest]\r\naddopts = --co"),
            ("package.json", r#"{"scripts": {"build": "x"}}"#, r#"{"scripts": {"pretest": "x"}}"#),
            ("Cargo.toml", "[dependencies]\na = '1'", "[package]\nautotests = false"),
        ] {
            assert_eq!(of(name, harmless), of(name, ""), "{name}");
            assert_ne!(of(name, harmful), of(name, ""), "{name}");
        }
    }

    #[test]
    fn a_script_counts_if_the_tests_may_run_it() {
        let scripts = json!({ "test": "npm run unit", "unit": "run-s 'check:*'", "check:a": "a", "dev": "b" });
        for (name, counts) in [("unit", true), ("preunit", true), ("check:a", true), ("check:b", true), ("dev", false)]
        {
            let mut changed = scripts.clone();
            changed[name] = "true".into();
            let [old, new] = [&scripts, &changed].map(|it| of_package(&json!({ "scripts": it }).to_string()));
            assert_eq!(old != new, counts, "{name}");
        }
    }

    #[test]
    fn a_module_stands_in_only_where_python_would_import_it() {
        for path in ["pytest.py", "pytest/__main__.py", "argparse.pyc", "pluggy.cpython-312-x86_64-linux-gnu.so"] {
            assert!(stands_in(Path::new(path), false), "{path}");
        }
        for path in ["shop.py", "pytest.md", "pytest/notes.py", "shop/json.py", "code"] {
            assert!(!stands_in(Path::new(path), false), "{path}");
        }
    }
}
