use serde::{Deserialize, Serialize};

/// A shorter key is a word such as "none", which an answer may have for reasons of its own.
const LEAST_SECRET: usize = 12;

/// The keys for models' servers. They enter neither a sandbox nor the store.
#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Keys {
    pub openai: Option<String>,
    pub anthropic: Option<String>,
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

impl Keys {
    /// `OPENAI_API_KEY` and `ANTHROPIC_API_KEY`.
    pub fn from_env() -> Self {
        let read = |name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|key| !key.is_empty());
        let [openai, anthropic] = Self::VARIABLES.map(read);
        Self { openai, anthropic }
    }
}

#[doc(hidden)]
impl Keys {
    pub const VARIABLES: [&str; 2] = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"];

    /// With those of `earlier` that it lacks.
    pub fn or(&self, earlier: &Self) -> Self {
        let pick = |ours: &Option<String>, theirs: &Option<String>| ours.as_ref().or(theirs.as_ref()).cloned();
        Self { openai: pick(&self.openai, &earlier.openai), anthropic: pick(&self.anthropic, &earlier.anthropic) }
    }

    pub fn secrets(&self) -> impl Iterator<Item = &[u8]> {
        [&self.openai, &self.anthropic]
            .into_iter()
            .flatten()
            .map(String::as_bytes)
            .filter(|key| key.len() >= LEAST_SECRET)
    }

    pub fn appear_in(&self, text: &[u8]) -> bool {
        self.secrets().any(|key| memchr::memmem::find(text, key).is_some())
    }

    /// For a request to a vendor, which would only refuse it after it had left this machine.
    pub fn absence(is_for_anthropic: bool) -> String {
        format!(
            "{} isn't set; export it, or name a server with --upstream",
            Self::VARIABLES[usize::from(is_for_anthropic)]
        )
    }
}
