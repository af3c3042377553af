use std::path::Path;

use crate::document::{Patterns, Syntax};
use crate::{Catalog, Circumstances, Setup, Variables, secrets};

/// Sets the agent of this command line up for a user whose home folder has these files.
fn set_up(line: &str, files: &[(&str, &str)]) -> (tempfile::TempDir, Setup) {
    let (home, variables) = (tempfile::tempdir().unwrap(), Variables::new());
    for (name, text) in files {
        let path = home.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
    }
    let program = Vec::from_iter(line.split(' ').map(Into::into));
    let given = Circumstances {
        program: &program,
        has_terminal: true,
        home: home.path(),
        variables: &variables,
        other_home: None,
        env: &Default::default(),
        projects: &[Path::new("/work/shop")],
        gateway: "http://gateway",
        placeholder: "placeholder",
        has_upstream: false,
        upstream_takes_all: false,
        has_key: &|_| false,
        may_log_in: &|_, _| true,
        own_file: &|_| Ok(None),
    };
    let catalog = Catalog::of(home.path(), &variables).unwrap();
    let setup = catalog.for_program(program[0].path()).unwrap().set_up(&given).unwrap();
    (home, setup)
}

#[test]
fn secrets_leave_a_copy_by_their_name_or_their_look_and_the_rest_stays() {
    let given = r#"{"apiKey": "a", "maxTokens": 9, "env_key": "MY_KEY", "token": "${TOKEN}", "model": "claude-opus-5-20260101",
        "url": "https://me:pw@mcp.test/sse?key=1", "args": ["--api-key", "b", "--port", "80", "TOKEN=c"],
        "env": {"WHATEVER": "f00dfeedf00dfeedf00dfeed12", "LEVEL": "debug"}, "headers": {"Authorization": "Bearer d"},
        "hook": "curl -H 'x-api-key: e' localhost", "rules": ["Bash(export TOKEN=*)"]}"#;
    let kept = r#"{"maxTokens": 9, "env_key": "MY_KEY", "token": "${TOKEN}", "model": "claude-opus-5-20260101",
        "url": "https://mcp.test/sse", "args": ["--api-key", "private", "--port", "80", "TOKEN=private"],
        "env": {"LEVEL": "debug"}, "hook": "curl -H 'x-api-key: private' localhost", "rules": ["Bash(export TOKEN=*)"]}"#;
    let mut document = Syntax::Json.parse(given).unwrap();
    let removed = secrets::remove(&mut document, Patterns { all: &["rules".into()], projects: &[] });
    assert_eq!(document, Syntax::Json.parse(kept).unwrap());
    assert_eq!(removed, ["apiKey", "url", "args", "env.WHATEVER", "headers.Authorization", "hook"]);
}

#[test]
fn a_file_as_an_editor_saves_it_reads_as_a_clean_one() {
    for (syntax, clean) in [
        (Syntax::Json, "{\n\"a\": \"é\" // why\n}"),
        (Syntax::Toml, "a = 'é'\n# why"),
        (Syntax::Yaml, "a: é\n# why"),
        (Syntax::Dotenv, "a=é\n# why"),
    ] {
        let saved = syntax.parse(&format!("\u{feff}\r\n{}\r\n\r\n", clean.replace('\n', "\r\n"))).unwrap();
        assert_eq!(saved.get("a").unwrap().text().unwrap(), "é");
        assert_eq!(syntax.parse(&syntax.print(&saved).unwrap()).unwrap(), syntax.parse(clean).unwrap());
    }
}

#[test]
fn a_reference_in_a_dotenv_file_stays_one() {
    let parsed = Syntax::Dotenv.parse("a=${PATH}\nb=\"$PATH/x\"\nc=\"\\$1\"").unwrap();
    assert_eq!(["a", "b", "c"].map(|name| parsed.get(name).unwrap().text().unwrap()), ["${PATH}", "$PATH/x", "$1"]);
}

#[test]
fn no_profile_copies_a_refresh_token_even_if_it_keeps_all() {
    let profile =
        "programs = ['own']\n[login]\ntitle = 't'\nname = 'openai'\nserver = 'https://x'\nfile = '~/auth.json'
        token = 'access'\nrefresh_token = 'refresh'\nkeep = ['**']\nrenew = 'r'";
    let login = r#"{"access": "a1", "refresh": "r2", "again": {"as": "r2"}}"#;
    let (_home, setup) = set_up("own", &[(".config/coppice/profiles/own.toml", profile), ("auth.json", login)]);
    let copy = setup.applied.login.unwrap().read().unwrap().unwrap().copy;
    assert!(copy.contains("a1") && !copy.contains("r2"), "{copy}");
}

#[test]
fn codex_keeps_its_approvals_and_a_read_only_one_stays_so_when_it_resumes() {
    let line = |setup: &Setup| Vec::from_iter(setup.program.iter().map(ToString::to_string)).join(" ");
    let (home, setup) = set_up("codex resume", &[(".codex/config.toml", "approval_policy = 'on-request'")]);
    assert!(setup.files[&home.path().join(".codex/config.toml")].contains("approval_policy = \"on-request\""));
    assert_eq!(line(&setup), "codex fork -c sandbox_mode=danger-full-access -c model_provider=coppice");
    let (_home, setup) = set_up("codex resume", &[(".codex/config.toml", "sandbox_mode = 'read-only'")]);
    assert_eq!((line(&setup).as_str(), setup.warnings.len()), ("codex fork -c model_provider=coppice", 1));
}

#[test]
fn the_manuals_example_is_a_profile() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/profiles.md")).unwrap();
    let example = manual.split_once("```toml").unwrap().1.split_once("```").unwrap().0;
    let settings = r#"{"model": {"apiKey": "sk-own"}}"#;
    let (_home, setup) =
        set_up("wren", &[(".config/coppice/profiles/wren.toml", example), (".wren/config.json", settings)]);
    let copy = setup.files.values().next().unwrap();
    assert!(
        copy.contains("http://gateway/v1") && !copy.contains("sk-own") && setup.applied.keys.contains_key("openai")
    );
}
