//! Keeps the runs of one tree to one version of the weights. A group that mixes them compares versions, and not actions.

use std::collections::BTreeSet;

use anyhow::Result;

use super::tree::{Family, Tree};
use crate::jobs::episode::Episode;

/// It has the user's label for the weights, and so each run's history tells which were asked.
pub const WEIGHTS_HEADER: &str = "x-coppice-weights";
/// In the ledger once the server has named a version itself.
pub const TELLS_VERSIONS: &str = "tells-versions";

impl Tree<'_> {
    /// Drops what an earlier command has sampled of the tree, unless its weights are known to be the present ones.
    pub(super) fn drop_stale_runs(&self) -> Result<()> {
        let (ledger, key, label) = (self.job.ledger, format!("{}.weights", self.name), &self.request.weights);
        let is_begun = |name: String| {
            [format!("{name}.began"), format!("{name}.setback"), name]
                .iter()
                .any(|key| ledger.get::<serde::de::IgnoredAny>(key).is_some())
        };
        let earlier = ledger.get::<Option<String>>(&key).flatten();
        // A server's own word is checked once the tree is whole.
        let is_unknown = self.server.is_some() && self.stage.job.ledger.get::<bool>(TELLS_VERSIONS).is_none();
        let is_stale = earlier != *label || label.is_none() && is_unknown;
        if is_stale && !self.request.mix_weights && (1..=self.request.roots).map(|it| self.root(it)).any(is_begun) {
            if label.is_none() {
                self.job.warn("unfinished trees are sampled anew, since the weights may have changed; the same --weights LABEL would say that they haven't".to_owned());
            }
            self.drop_runs()?;
        }
        ledger.put(&key, label)
    }

    pub(super) fn drop_runs(&self) -> Result<()> {
        self.runs().try_for_each(|name| Episode::abandon(self.job, &name))?;
        (1..=self.request.roots).for_each(|number| self.job.ledger.forget(&format!("{}.turn", self.root(number))));
        self.job.retract(|work| work.starts_with(&format!("{}.r", self.name)));
        Ok(())
    }

    /// The models and versions of its turns, if those are several and the user hasn't allowed that.
    pub(super) fn mixture_in(&self, families: &[Family]) -> Result<Option<String>> {
        let mut all = BTreeSet::new();
        for (_, run) in families.iter().flat_map(|family| &family.runs).filter(|_| !self.request.mix_weights) {
            for source in self.trail(run)?.turns.into_iter().map(|turn| turn.source) {
                all.insert(Vec::from_iter(source.model.into_iter().chain(source.weights)).join(" at "));
            }
        }
        // The turns of a released version's ledger have neither.
        all.remove("");
        Ok((all.len() > 1).then(|| Vec::from_iter(all).join(", ")))
    }
}
