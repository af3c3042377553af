//! Runs the meta-agents, and their examples.

use std::process::Command;

use serde_json::{Value, json};

use crate::rig::words_of;
use crate::{Asked, Finished, Line, Model, Rig, Running};

impl Finished {
    /// The one object that a job prints, whether or not it is finished.
    #[track_caller]
    pub fn object(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|_| panic!("it printed no object: {}", self.stderr))
    }
}

impl Asked {
    /// What a meta-agent's conversation opens with, if that is what this is.
    pub fn question(&self) -> Option<Value> {
        let (_, first) = self.said().into_iter().find(|(role, _)| role == "user")?;
        serde_json::from_str(&first).ok().filter(Value::is_object)
    }
}

impl Line {
    pub fn say(&mut self, text: impl ToString) {
        let reply = json!({ "choices": [{ "message": { "content": text.to_string() } }] });
        self.respond(200, "", &reply.to_string());
    }
}

impl Rig {
    /// Runs `examples/meta/run.py` with the words of `line`.
    #[track_caller]
    pub fn example(&self, line: &str) -> Finished {
        let finished = self.try_example(line);
        finished.ok();
        finished
    }

    #[track_caller]
    pub fn try_example(&self, line: &str) -> Finished {
        self.copy_from_checkout(&["examples/meta"]);
        Running::start(self.program("python3").args(["-B", "../meta/run.py"]).args(line.split(' '))).finish()
    }

    /// A meta-agent's command on `programs/agent.py`, from the words of `line` in which each `_` stands for the next of `texts`.
    /// The agent's first message is its prompt.
    pub fn job(&self, model: &Model, line: &str, texts: &[&str]) -> Command {
        self.add_program("agent.py");
        let mut command = self.coppice(&words_of(line, texts));
        let agent = "from agent import *; work([user(sys.stdin.read())])";
        command.args(["--json", "--upstream", &model.url, "--", "python3", "-Bc", agent]);
        command
    }

    #[track_caller]
    pub fn try_job(&self, model: &Model, line: &str, texts: &[&str]) -> Finished {
        Running::start(&mut self.job(model, line, texts)).finish()
    }

    #[track_caller]
    pub fn rows(&self, file: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.project.join(file)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
