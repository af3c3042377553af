//! Names that stand for the hosts of a package registry, wherever hosts are allowed.

use crate::HostRule;

/// Each has its port, since a name without one would open the host's other services too.
const REGISTRIES: [(&str, &[&str]); 11] = [
    (
        "apt",
        &["deb.debian.org:80", "security.debian.org:80", "*.ubuntu.com:80", "deb.debian.org:443", "*.ubuntu.com:443"],
    ),
    ("conda", &["conda.anaconda.org:443", "repo.anaconda.com:443"]),
    ("crates", &["crates.io:443", "index.crates.io:443", "static.crates.io:443"]),
    ("github", &["github.com:443", "api.github.com:443", "codeload.github.com:443", "*.githubusercontent.com:443"]),
    ("go", &["proxy.golang.org:443", "sum.golang.org:443"]),
    ("huggingface", &["huggingface.co:443", "*.huggingface.co:443", "*.hf.co:443"]),
    (
        "maven",
        &[
            "repo.maven.apache.org:443",
            "repo1.maven.org:443",
            "plugins.gradle.org:443",
            "plugins-artifacts.gradle.org:443",
        ],
    ),
    ("npm", &["registry.npmjs.org:443", "registry.yarnpkg.com:443"]),
    ("nuget", &["api.nuget.org:443"]),
    ("pypi", &["pypi.org:443", "files.pythonhosted.org:443"]),
    ("rubygems", &["rubygems.org:443", "index.rubygems.org:443"]),
];

fn rules(hosts: &[&str]) -> Vec<HostRule> {
    hosts.iter().map(|host| host.parse().expect("a test parses each")).collect()
}

#[doc(hidden)]
impl HostRule {
    /// A registry's hosts if this is its name, without a port. Otherwise itself.
    pub fn expanded(self) -> Vec<Self> {
        let found = REGISTRIES.iter().find(|(name, _)| *name == self.to_string());
        found.map_or_else(|| vec![self], |(_, hosts)| rules(hosts))
    }

    /// The command line that lets a branch reach this destination.
    pub fn command_for(&self, branch: &str) -> String {
        // A shell would take the brackets of an address for a pattern.
        let quote = if self.host().starts_with('[') { "'" } else { "" };
        format!("coppice allow {branch} {quote}{}{quote}", self.suggestion())
    }

    /// What to allow so that this destination can be reached: the name of its registry, or else itself.
    fn suggestion(&self) -> String {
        let found = REGISTRIES.iter().find(|(_, hosts)| rules(hosts).iter().any(|rule| rule.admits(self)));
        // A forge takes uploads from anyone with an account, so it is allowed one host at a time unless it is named.
        found.map(|(name, _)| *name).filter(|name| *name != "github").map_or_else(|| self.to_string(), str::to_owned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stands_for_its_hosts_and_is_suggested_for_each() {
        let rule = |text: &str| text.parse::<HostRule>().unwrap();
        for (name, hosts) in REGISTRIES {
            assert_eq!(rule(name).expanded().len(), hosts.len());
        }
        assert_eq!(rule("npm:80").expanded(), [rule("npm:80")]);
        assert_eq!(
            ["files.pythonhosted.org:443", "pypi.org:22"].map(|host| rule(host).suggestion()),
            ["pypi", "pypi.org:22"]
        );
    }
}
