//! The tasks in `fixtures/tasks`, which have the shapes of Terminal-Bench's. Only root can give them a network and a range.

use std::process::{Command, Stdio};

use coppice_tests::*;

/// Runs a script as the rig's user, in a network that has `programs/suite_world.py`. The tasks are in `../tasks`.
fn in_the_world(rig: &Rig, script: &str) -> Vec<String> {
    let (tools, root) = (tools(), rig.root.display());
    let settings = format!(
        "set -o pipefail; trap 'coppice daemon stop >&2 || :' EXIT
        export PATH=$PATH:{tools}/suites/bin PYTHONPATH={root}/python LITELLM_LOCAL_MODEL_COST_MAP=True HARBOR_TELEMETRY=0"
    );
    let mut inner = rig.program("bash");
    inner.args(["-ec", &format!("{settings}\n{script}")]);
    let world = format!(
        r#"cp -r --no-preserve=mode {CHECKOUT}/{{python,tests/fixtures/tasks}} ..
        (cd ..; python3 -B {CHECKOUT}/tests/programs/suite_world.py {tools}); "$@""#
    );
    let mut command = Command::new("unshare");
    command.args([
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
        "bash",
        "-ec",
        &format!("PATH=$PATH:/usr/sbin; {world}"),
        "world",
    ]);
    command.arg(inner.get_program()).args(inner.get_args()).current_dir(inner.get_current_dir().unwrap());
    command
        .env_clear()
        .envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Running::start(&mut command).finish_however_long().ok().lines().map(str::to_owned).collect()
}

const VET: &str = r#"coppice vet ../tasks -j3 --json | python3 -c 'import json, sys
for task in json.load(sys.stdin)["tasks"]: print(*task.values())'"#;

const HARBOR: &str = r#"harbor run --path ../tasks --agent oracle --env coppice.harbor:CoppiceEnvironment --jobs-dir jobs --job-name all -n3 -yq >&2
python3 -c 'import glob, json
for trial in map(json.load, map(open, sorted(glob.glob("jobs/all/*/result.json")))):
    print(trial["task_name"], trial["exception_info"] or trial["verifier_result"]["rewards"]["reward"])'"#;

/// Each order is answered with the counts of the web service, PostgreSQL and Redis, which are one only if no step parts them.
const UNDER_LOAD: &str = r#"coppice new main --image ../tasks/shop/environment --compose ../tasks/shop/environment/docker-compose.yaml --no-dir --allow-host '*' >&2
step() { coppice exec "$@" 2>warnings; [[ ! -s warnings ]] || { cat warnings >&2; false; }; }
step main 'order() { exec 3<>/dev/tcp/web/8000 && printf "GET / HTTP/1.0\r\n\r\n" >&3 && tail -1 <&3; }
    for client in 1 2 3; do until [[ -e enough ]]; do order; done >>answers 2>&1 & done; until [[ -s answers ]]; do :; done'
check() {
    step $1 'touch enough; wait; sort -n answers | diff - /receipts/all && awk "\$1 != NR || \$2 != NR || \$3 != NR { exit 1 }" /receipts/all'
    [[ $(step $1 --service db 'psql -U postgres -Atc "select count(*) from orders"') = $(step $1 'wc -l <answers') ]]
    echo "$1 is consistent"
}
for moment in $(seq ${COPPICE_TEST_MOMENTS-3}); do
    step main "sleep .$((RANDOM % 3))$RANDOM"; coppice fork main busy >&2; check busy >&2; coppice discard busy >&2
done
coppice fork main side >&2; step side 'sleep .1'; coppice fork side deeper >&2; coppice fork main from-disk >&2
for branch in main side deeper; do check $branch; done
coppice daemon stop >&2; check from-disk"#;

fn all_are_sound(rig: &Rig) {
    let names = ["compiler", "git-ssh", "nginx", "postgres", "shop"];
    let expected = [
        &names.map(|name| format!("{name} 0.0 1.0 None"))[..],
        &names.map(|name| format!("{name} 1.0")),
        &["main", "side", "deeper", "from-disk"].map(|name| format!("{name} is consistent")),
    ];
    assert_eq!(in_the_world(rig, &[VET, HARBOR, UNDER_LOAD].join("\n")), expected.concat());
}

mod as_root {
    use super::*;

    #[test]
    fn roots_solutions_score_and_a_shop_forks_under_load() {
        all_are_sound(&Rig::new(User::root()));
    }

    #[test]
    fn with_a_range_solutions_score_and_a_shop_forks_under_load() {
        all_are_sound(&Rig::with_range(Some(USUAL_RANGE)));
    }
}
