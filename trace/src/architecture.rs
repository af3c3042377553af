use serde::{Deserialize, Serialize};

/// A kind of processor that coppice runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Architecture {
    /// Also that of a stored object which names no architecture.
    #[default]
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    /// As container images name it, then as `uname` does.
    pub const fn names(self) -> [&'static str; 2] {
        match self {
            Self::X86_64 => ["amd64", "x86_64"],
            Self::Aarch64 => ["arm64", "aarch64"],
        }
    }

    /// As container images name it, with the system.
    pub fn platform(self) -> String {
        format!("linux/{}", self.names()[0])
    }

    /// Whether it is what a Dockerfile or a compose file asks for with this platform.
    pub fn is_platform(self, platform: &str) -> bool {
        let name = platform.strip_prefix("linux/").unwrap_or(platform);
        let baseline = if self == Self::Aarch64 { "/v8" } else { "/v1" };
        platform == "linux" || self.names().contains(&name.strip_suffix(baseline).unwrap_or(name))
    }
}

impl std::fmt::Display for Architecture {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(if *self == Self::Aarch64 { "arm64" } else { "x86-64" })
    }
}
