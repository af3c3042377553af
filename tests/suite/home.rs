//! The home folder is private, but for what programs need. Every secret here is made up, and says `hush`.

use coppice_tests::*;

/// Shell text that writes a secret to each path.
fn plant(paths: &str) -> String {
    format!("for f in {paths}; do mkdir -p \"$(dirname \"$f\")\"; echo hush >\"$f\"; done")
}

/// Shell text that makes an executable script.
fn script(path: &str, text: &str) -> String {
    format!("mkdir -p $(dirname {path}); cat >{path} <<END\n{text}\nEND\nchmod +x {path}")
}

fn add_to_path(rig: &mut Rig, folders: &[&str]) {
    let added = Vec::from_iter(folders.iter().map(|folder| rig.home.join(folder).display().to_string())).join(":");
    rig.env.insert("PATH", format!("{added}:{}", rig.env["PATH"].display()).into());
}

/// The files under the rig's folder in which the branch can read a secret. The command mustn't spell it.
fn leaks(rig: &Rig, branch: &str) -> String {
    let root = rig.root.display();
    rig.exec(branch, &format!("grep -rls 'hus[h]' {root}/ --exclude=coppice | sed 's|^{root}/||' | LC_ALL=C sort"))
}

fn rule(rig: &Rig, branch: &str, name: &str) -> Vec<String> {
    let policy = rig.run(&format!("policy {branch}"));
    let values = policy.lines().filter_map(|line| line.strip_prefix(name)?.trim().strip_prefix(rig.home.to_str()?));
    values.map(|path| format!("~{path}")).collect()
}

#[apply(scenario)]
fn nothing_of_it_shows_unless_it_is_asked_for(rig: &Rig) {
    rig.host(&format!(
        "cd; {}",
        plant("other/.env .gemini/oauth_creds.json .config/new/token snap/firefox/key4.db Documents/a notes .bashrc .aws/{config,credentials}")
    ));
    rig.host("coppice new main; coppice new locked --ro /; coppice new asked --ro ~/Documents --rw ~/notes --ro ~/.aws/config");
    rig.host(&format!("cd; {}", plant("later .config/later")));
    assert_eq!((leaks(rig, "main"), leaks(rig, "locked"), rig.exec("main", "ls -A ~")), Default::default());
    assert_eq!(leaks(rig, "asked"), "home/.aws/config\nhome/Documents/a\nhome/notes");
    assert_eq!(rule(rig, "asked", "shown"), ["~/.aws/config", "~/Documents", "~/notes"]);
    assert_eq!(rule(rig, "asked", "private"), ["~"]);

    rig.exec("asked", "! touch ~/Documents/b && echo more >>~/notes && mkdir ~/other && echo own >~/other/.env");
    rig.run("fork asked copy");
    assert_eq!(rig.exec("copy", "cat ~/notes ~/other/.env"), "hush\nmore\nown");
    assert_eq!(rig.host("cat ~/notes"), "hush");
    // The host's file is neither the old side of a patch, nor in a merge's way.
    rig.exec("main", "mkdir ~/other; echo own >~/other/.env");
    assert!(!rig.run("diff main").contains("hush"));
    rig.try_with("cat main _", &[rig.home.join("notes").to_str().unwrap()]).fails(1, &["notes"]);
    rig.host("coppice fork main@0 early; coppice merge main early");

    rig.host("coppice new whole --ro ~ --ro ~/.aws/config");
    assert!(leaks(rig, "whole").contains("home/.aws/config\nhome/.bashrc"));
    assert!(!["credentials", "oauth", "snap"].iter().any(|name| leaks(rig, "whole").contains(name)));
}

#[apply(scenario)]
fn the_programs_on_the_path_work_without_what_lies_beside_them(rig: &mut Rig) {
    let beside = |file: &str| format!("#!/bin/sh\ncat \\$(dirname \\$(realpath \\$0))/{file}");
    let layout = [
        script(".tool/bin/tool", &beside("../share/data")),
        script("bin/mine", "#!/bin/sh\necho mine"),
        script(".local/share/agent/versions/1.2/agent", &beside("data")),
        script(".wrapped/node_modules/wrapped/run", &beside("../needed/data")),
        script(".local/bin/wrapper", r#"#!/bin/sh
            [ ! -e ~/.keys ] || . ~/.keys; exec "\$HOME/.wrapped/node_modules/wrapped/run" "\$@""#),
        script("other/deploy", "#!/bin/sh\necho deploy"),
        script(".mixed/mixed", "#!/bin/sh\necho mixed"),
        script(".direct/direct", &beside("lib/data")),
        script(".local/bin/viavenv", "#!$HOME/venvs/one/bin/python\nimport edited"),
        "mkdir -p .tool/share .wrapped/node_modules/needed .direct/lib src/edited; echo 1 >.tool/share/data; echo 4 >.direct/lib/data
        echo 2 >.local/share/agent/versions/1.2/data; echo 3 >.wrapped/node_modules/needed/data; mv .tool tool-1; ln -s tool-1 .tool
        ln -s ~/.local/share/agent/versions/1.2/agent ~/other/deploy .local/bin; ln -s ~/Documents .local/bin/folder
        python3 -m venv --without-pip venvs/one; echo 'print(5)' >src/edited/edited.py
        echo ~/src/edited >$(echo venvs/one/lib/*/site-packages)/edited.pth".to_owned(),
        plant(
            "notes .keys bin/.env .local/share/{other,agent}/login .tool/{config.yml,sessions/1} .wrapped/auth.json other/{.env,config} \
            .mixed/state Documents/a src/edited/{.env,.private/a,deep/er/secrets.yaml} src/sibling/a venvs/one/notes",
        ),
    ];
    rig.host(&format!("cd\n{}\ntouch .profile", layout.join("\n")));
    add_to_path(rig, &["", ".tool/bin", "bin", ".local/bin", ".mixed"]);
    rig.run("new main");
    assert_eq!(
        rig.exec("main", "echo $(tool; agent; wrapper; viavenv; mine; deploy; mixed)"),
        "1 2 3 5 mine deploy mixed"
    );
    assert_eq!(rig.exec("main", "PATH=/usr/bin; bash -lc tool; PATH=$PATH:/bin"), "1");
    assert_eq!(leaks(rig, "main"), "");
    assert_eq!(rig.host("coppice run direct -- ~/.direct/direct"), "4");
}

#[apply(scenario)]
fn writes_to_a_shown_folder_are_steps_like_any_other(rig: &mut Rig) {
    rig.env.remove("COPPICE_HOME");
    rig.host("cd; mkdir -p src/app .cargo/registry/{old,kept} .cargo/bin; echo host | tee .cargo/registry/{old,kept}/file; chmod 750 .");
    (rig.project, rig.store) = (rig.home.join("src/app"), rig.home.join(".local/share/coppice"));
    rig.run("new main");
    rig.exec("main", ":");
    assert_eq!(rig.run("diff main"), "");
    rig.exec(
        "main",
        "cd ~/.cargo; rm -r registry/old; echo more >>registry/kept/file; echo 1 | tee lock bin/new; chmod 700 ~",
    );
    rig.exec("main", "mv registry/kept registry/moved; echo 2 >>lock");
    rig.host("coppice fork main@1 early; coppice merge main early");
    let look = "cd ~/.cargo; echo $(find . -type f | sort; cat lock registry/*/file; stat -c %a ~)";
    let wanted = "./bin/new ./lock ./registry/moved/file 1 2 host more 700";
    assert_eq!(rig.exec("early", look), wanted);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, look), wanted, "{branch}"));
    assert_eq!(rig.host("cd ~/.cargo; echo $(find . -type f | sort)"), "./registry/kept/file ./registry/old/file");
}

const SETTINGS: &str = r#"cd; mkdir -p .cargo/registry .m2/repository .gradle .config/{git,pip} dotfiles .nvm/versions/node/v1/etc work
cat >dotfiles/gitconfig <<'END'
[user]
    name = Token Keeper # hush
    email = me@example.org
[url "https://me:hush@example.org/"]
    insteadOf = https://example.org/
[url "ssh://git@example.org/"]
    insteadOf = short:
[http "https://example.org"]
    extraheader = X-Anything: hush
[credential] helper = "!f() { echo password=hush; \
    }; f"
[github]
    pat = hush
[alias]
    up = !curl -u me:hush example.org
[core]
    excludesFile = ~/dotfiles/ignore
    sshCommand = env TOKEN=hush ssh
[include]
    path = work/included
END
ln -s dotfiles/gitconfig .gitconfig; echo '*.tmp' >dotfiles/ignore
printf '[init]\ndefaultBranch = trunk\n[sendemail]\nsmtpPass = hush\n' >work/included
cat >.cargo/config.toml <<'END'
[build]
jobs = 3
[registries.own]
index = "sparse+https://hush@example.org/index/"
token = """
hush"""
[http]
extra = { secret-key = "hush" }
[env]
ANYTHING = "hush"
END
printf '[global]\nindex-url = https://me:hu/sh-hush@example.org/simple\nextra-index-url =\n  https://example.org/a?sig=hush\n' >.config/pip/pip.conf
printf 'channels:\n- https://example.org/t/hush/own\n- conda-forge\nanaconda_token:\n  hush\n' >.condarc
printf 'org.gradle.parallel=true\nnexusPw=hush\norg.gradle.jvmargs=-Ddb.password=hush\n' >.gradle/gradle.properties
printf 'prefix=/a\n//example.org/:_authToken=hush\n' | tee .npmrc .nvm/.npmrc >.nvm/versions/node/v1/etc/npmrc
echo '<settings><!-- hush --><servers><server><password>hush</password></server></servers><offline>true</offline><mirrors><mirror>
<url>https://me:hush@example.org/m</url></mirror></mirrors><profiles><profile><properties><a>hush</a></properties></profile></profiles></settings>' >.m2/settings.xml
echo hush | tee .mambarc .cargo/credentials.toml{,.old} .config/git/credentials .m2/settings-security.xml dotfiles/zshrc"#;

#[apply(scenario)]
fn settings_come_without_their_credentials(rig: &Rig) {
    rig.host(SETTINGS);
    rig.host("coppice new main; coppice new whole --ro ~; coppice new shy --hide ~/.gitconfig");
    assert_eq!(leaks(rig, "main"), "");
    assert_eq!(leaks(rig, "whole"), "home/.cargo/credentials.toml.old\nhome/.nvm/.npmrc\nhome/dotfiles/zshrc");
    assert_eq!(rig.host("grep -rl hush $COPPICE_HOME/layers || :"), "");
    let git = "git config --global --includes --list | grep -v ^include; git init -q; touch a.tmp; git status -s";
    let wanted = "user.name=Token Keeper
user.email=me@example.org
url.https://example.org/.insteadof=https://example.org/
url.ssh://git@example.org/.insteadof=short:
core.excludesfile=~/dotfiles/ignore
init.defaultbranch=trunk";
    assert_eq!(rig.exec("main", git), wanted);
    let others = "cd; cat .cargo/config.toml .config/pip/pip.conf .condarc .gradle/* .nvm/*/*/*/etc/npmrc .m2/*.xml";
    let wanted = r#"[build]
jobs = 3
[registries.own]
index = "sparse+https://example.org/index/"
[http]
[global]
index-url = https://example.org/simple
extra-index-url =
  https://example.org/a
channels:
- https://example.org/own
- conda-forge
org.gradle.parallel=true
prefix=/a
<settings><offline>true</offline><mirrors><mirror>
<url>https://example.org/m</url></mirror></mirrors><profiles><profile></profile></profiles></settings>"#;
    assert_eq!(rig.exec("main", others), wanted);
    assert!(rule(rig, "main", "copied").contains(&"~/.gitconfig".to_owned()));
    rig.exec("shy", "! git config user.name");

    rig.exec("main", "git config --global user.name Other");
    let patch = rig.run("diff main --all");
    assert!(patch.contains("-    name = Token Keeper") && !patch.contains("hush"), "{patch}");
    rig.host("coppice new named --ro ~/.m2/settings.xml --ro ~/.npmrc");
    assert_eq!(leaks(rig, "named"), "home/.m2/settings.xml\nhome/.npmrc");
}

#[apply(scenario)]
fn the_projects_links_lead_only_to_installs(rig: &Rig) {
    let git = "git -c user.name=a -c user.email=a@example.org";
    rig.host(&format!(
        "(cd; {}; echo '{{}}' | tee other/package.json >linked/package.json; echo linked >linked/index.js\n{}
        python3 -m venv --without-pip venv; echo 'print(1)' >$(echo venv/lib/*/site-packages)/installed.py)
        mkdir node_modules; ln -s ~/.ssh ~/Documents ~/Documents/a ~/other/bin/run .; ln -s ~ all; ln -s ~/other node_modules
        echo gitdir: ~/other/.git >gitfile; echo home = ~/Documents >pyvenv.cfg; echo ~/other >planted.pth
        git init -q; git add .; {git} commit -qm planted; mkdir sub; mv gitfile sub/.git
        ln -s ~/linked node_modules; ln -s ~/venv .venv; ln -s ~/Documents untracked",
        plant(".ssh/id Documents/a other/{notes,lib/a,.git/config} linked/.env"),
        script("other/bin/run", "hush"),
    ));
    let warned = rig.try_run("new main --ro Documents --ro all").stderr;
    assert!(warned.contains("/Documents, ") && warned.contains("--ro"), "{warned}");
    assert_eq!(
        rig.exec("main", "grep -rls 'hus[h]' ~; cat node_modules/linked/*.js; .venv/bin/python -m installed"),
        "linked\n1"
    );
}

#[apply(scenario)]
fn a_worktree_has_its_repository_and_no_more(rig: &mut Rig) {
    rig.host(&format!(
        "cd; git config --global user.name a; git config --global user.email a@example.org; git init -q main; cd main; {}
        git remote add origin https://hush@example.org/a; git commit -qm one --allow-empty; git worktree add -q ../tree",
        plant(".env")
    ));
    rig.project = rig.home.join("tree");
    rig.run("new main");
    rig.exec("main", "touch a; git add a; git commit -qm two");
    rig.run("fork main copy");
    assert_eq!(rig.exec("copy", "git log --format=%s; git remote get-url origin"), "two\none\nhttps://example.org/a");
    assert_eq!(leaks(rig, "copy"), "");
}

#[apply(scenario)]
fn a_home_folder_is_private_however_it_is_reached(rig: &mut Rig) {
    rig.host(&format!(
        "cd ..; {}; ln -s home link; ln -s ../cache home/.cache; mkdir cache/pip; echo wheel >cache/pip/a",
        plant("home/notes cache/tool/a config/tool/a account/notes person/notes")
    ));
    rig.env.insert("HOME", rig.root.join("link").into());
    rig.env.insert("XDG_CONFIG_HOME", rig.root.join("config").into());
    let (root, User { uid, gid }) = (rig.root.display(), rig.user);
    let setup = format!(
        "printf '%s\\n' me:x:{uid}:{gid}::{root}/account:/bin/sh you:x:1234:1::{root}/person:/bin/sh sys:x:1235:1::/usr:/bin/sh >../passwd
        mkdir ../alias; mount --bind ~ ../alias; mount --bind ../passwd /etc/passwd
        mount -t tmpfs none /home; mount -t tmpfs none /root; {}",
        plant("/home/other/notes /root/notes")
    );
    let script = format!(
        "coppice new main >&2; mkdir /home/later; echo hush >/home/later/notes
        coppice exec main 'grep -rls hus[h] {root} /home /root --exclude=coppice; echo own >~/a; cat ~/a ~/.cache/pip/a'"
    );
    assert_eq!(rig.host_apart("--mount", &setup, &script), "own\nwheel");
}

#[apply(scenario)]
fn a_project_that_is_the_home_folder_has_none_of_its_programs_state(rig: &mut Rig) {
    rig.host(&format!(
        "cd; {}; echo code >app; echo '*.o' >.gitignore; git config --global user.name Me",
        plant(".gemini/a .config/new/a .bashrc")
    ));
    rig.project = rig.home.clone();
    assert!(rig.try_run("new main").stderr.contains(".gemini"));
    assert_eq!(rig.exec("main", "cat app .gitignore; git config user.name; echo new >>app"), "code\n*.o\nMe");
    assert_eq!(leaks(rig, "main"), "");
    rig.run("apply main");
    assert_eq!(rig.host("cat app .gemini/a .bashrc"), "code\nnew\nhush\nhush");
}

#[apply(scenario)]
fn a_second_store_is_private_wherever_it_is(rig: &Rig) {
    let second = |store: &str| {
        format!(
            "(mkdir -p ../theirs; cd ../theirs; echo hush >a; export COPPICE_HOME={store}
            coppice new main; coppice push main {store}-remote; coppice daemon stop)"
        )
    };
    rig.host(&format!("{}; {}; rm -r ../theirs", second("../far/away"), second("../project/inner")));
    rig.host("coppice new main; coppice exec main 'sleep 600 &'");
    rig.host(&format!("{}; rm -r ../theirs", second("../late/store")));
    assert_eq!(rig.exec("main", "find . ../far ../late -type f; pgrep -c sleep"), "1");
}

#[apply(rootless_scenario)]
fn neither_a_fork_nor_a_rollback_nor_a_pull_shows_more(rig: &Rig) {
    let other = crate::remote::neighbour(rig);
    rig.host(&format!("cd; {}; mkdir -p .cache/pip; echo wheel >.cache/pip/a", plant("Documents/a")));
    rig.host("coppice new main; coppice new wide --rw ~/Documents; coppice push wide ../remote");
    rig.try_with("fork main more --ro _", &[rig.home.join("Documents").to_str().unwrap()]).fails(1, &["is private"]);
    rig.host("coppice fork main less --hide ~/Documents --ro ~ --ro ~/.cache; coppice rollback main wide@0");
    assert_eq!([leaks(rig, "main"), leaks(rig, "less"), leaks(rig, "wide")], ["", "", "home/Documents/a"]);

    assert!(other.try_run("pull ../remote wide").stderr.contains("no longer sees"));
    assert_eq!(other.exec("wide", "cat ~/.cache/pip/a; ls ~"), "wheel");
    other.host("coppice pull ../remote wide granted --ro ~/Documents");
    assert_eq!(other.exec("granted", "cat ~/Documents/a"), "hush");
}

#[apply(rootless_scenario)]
fn a_push_names_what_git_would_not_send(rig: &Rig) {
    rig.host(
        "git init -q; mkdir -p build/deep src; touch build/deep/{1..9} src/{a.c,a.o,kept.o,local}; echo 1 >.env; echo '*.swp' >~/ignore
        printf '.env\\n/build\\n*.o\\n' >.gitignore; echo '!kept.o' >src/.gitignore; echo local >>.git/info/exclude; touch a.swp
        git config --global core.excludesFile '~/ignore'; coppice new main",
    );
    rig.exec("main", "rm .env; mkdir -p ~/.agent ~/many; touch ~/.agent/login /tmp/scratch ~/many/{1..99}");
    let (named, home) = (rig.try_run("push main ../remote").stderr, rig.home.display());
    let wanted = format!(
        "warning: sending these files that git ignores:
  .env
  a.swp
  build/ (9 files)
  src/a.o
  src/local
warning: sending these files from outside the project:
  /tmp/scratch
  {home}/.agent/login
  {home}/.gitconfig
  {home}/ignore
  {home}/many/ (99 files)
warning: sending these files of the host's that its processes hold:
"
    );
    assert!(named.starts_with(&wanted) && named.contains("/bash\n"), "{named}");
    rig.exec("main", "touch b.o");
    let named = rig.try_run("push main ../remote").stderr;
    assert!(named.contains("ignores:\n  b.o\nwarning") && !named.contains("outside"), "{named}");
}
