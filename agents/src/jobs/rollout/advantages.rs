//! Tree-GRPO's advantages, from rewards alone.

/// Rewards that differ by less than this share of their size are equal but for rounding.
const ROUNDING: f64 = 1e-9;

/// Each less the mean, over the sample's standard deviation. Equal rewards all give 0.
pub fn standardized(rewards: &[f64]) -> Vec<f64> {
    // Scaled, so that no square overflows or vanishes.
    let size = rewards.iter().fold(f64::MIN_POSITIVE, |most, reward| reward.abs().max(most));
    let (scaled, count) = (rewards.iter().map(|reward| reward / size), rewards.len() as f64);
    let mean = scaled.clone().sum::<f64>() / count;
    let deviation = (scaled.clone().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt();
    scaled.map(|reward| if deviation > ROUNDING { (reward - mean) / deviation } else { 0.0 }).collect()
}

pub struct Family {
    /// Of the root's actions before the fork.
    pub before: f64,
    /// Of those from the fork on: the root's, then each sibling's.
    pub after: Vec<f64>,
}

/// Each family is a root's reward and then its siblings'. A root that has none is scored as in flat GRPO.
pub fn of_tree(families: &[Vec<f64>]) -> Vec<Family> {
    let roots = standardized(&Vec::from_iter(families.iter().map(|rewards| rewards[0])));
    let family = |(rewards, before): (&Vec<f64>, f64)| Family {
        before,
        after: if rewards.len() > 1 { standardized(rewards) } else { vec![before] },
    };
    families.iter().zip(roots).map(family).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_are_compared_among_roots_and_suffixes_within_a_family() {
        let tree = of_tree(&[vec![1.0, 0.0, 0.0, 0.0], vec![0.0, 0.0, 0.0], vec![0.5]]);
        assert_eq!(Vec::from_iter(tree.iter().map(|family| family.before)), [1.0, -1.0, 0.0]);
        assert_eq!(
            Vec::from_iter(tree.iter().map(|family| &*family.after)),
            [&[1.5, -0.5, -0.5, -0.5][..], &[0.0; 3], &[0.0]]
        );
        assert_eq!(of_tree(&[vec![1.0], vec![0.5], vec![0.0]])[0].after, [1.0]);
    }

    #[test]
    fn equal_or_extreme_rewards_are_safe() {
        for equal in [&[][..], &[7.0], &[0.0; 3], &[0.1; 7], &[0.1 + 0.2, 0.3], &[f64::MAX; 2]] {
            assert_eq!(standardized(equal), vec![0.0; equal.len()]);
        }
        for size in [1e-300, 1.0, f64::MAX] {
            assert_eq!(standardized(&[-size, 0.0, size]), [-1.0, 0.0, 1.0]);
        }
    }

    const TURNS: usize = 6;

    struct Estimate {
        /// For each turn, the sum of the advantage times the coin.
        gradient: [f64; TURNS],
        played: usize,
        /// The mean squared advantage of the turns that don't matter.
        stray: f64,
    }

    /// Each turn is a coin, and the reward is one of them.
    fn estimate(
        random: &mut fastrand::Rng,
        decisive: usize,
        (roots, siblings): (usize, usize),
        fork_at: Option<usize>,
    ) -> Estimate {
        let mut families = Vec::new();
        for _ in 0..roots {
            let (fork, root) = (fork_at.unwrap_or_else(|| random.usize(..TURNS)), [(); TURNS].map(|()| random.bool()));
            let sibling = |_| std::array::from_fn(|turn| if turn < fork { root[turn] } else { random.bool() });
            families.push((fork, Vec::from_iter([root].into_iter().chain((0..siblings).map(sibling)))));
        }
        let rewards: Vec<_> =
            families.iter().map(|(_, runs)| runs.iter().map(|run| f64::from(run[decisive])).collect()).collect();
        let (mut gradient, mut played, mut idle) = ([0.0; TURNS], 0, Vec::new());
        for ((fork, runs), family) in families.iter().zip(of_tree(&rewards)) {
            for (member, run) in runs.iter().enumerate() {
                for turn in if member == 0 { 0 } else { *fork }..TURNS {
                    let advantage = if turn < *fork { family.before } else { family.after[member] };
                    gradient[turn] += if run[turn] { advantage } else { -advantage };
                    played += 1;
                    idle.extend((turn != decisive).then_some(advantage * advantage));
                }
            }
        }
        Estimate { gradient, played, stray: idle.iter().sum::<f64>() / idle.len() as f64 }
    }

    /// Over many groups: turns played, stray advantage, and the gradient's noise on the other turns against its signal.
    fn measure(decisive: usize, shape: (usize, usize), fork_at: Option<usize>) -> [f64; 3] {
        const GROUPS: usize = 1000;
        let mut random = fastrand::Rng::with_seed(1);
        let groups: Vec<_> = (0..GROUPS).map(|_| estimate(&mut random, decisive, shape, fork_at)).collect();
        let mean = |of: &dyn Fn(&Estimate) -> f64| groups.iter().map(of).sum::<f64>() / GROUPS as f64;
        let signal = mean(&|group| group.gradient[decisive]);
        for turn in (0..TURNS).filter(|turn| *turn != decisive) {
            assert!(
                mean(&|group| group.gradient[turn]).abs() < signal / 20.0,
                "turn {turn} gets credit for turn {decisive}"
            );
        }
        let noise = mean(&|group| {
            group.gradient.iter().map(|each| each * each).sum::<f64>() - group.gradient[decisive].powi(2)
        });
        [mean(&|group| group.played as f64), mean(&|group| group.stray), noise / (signal * signal)]
    }

    /// `cargo test -p coppice-agents noisy -- --nocapture` prints the figures.
    #[test]
    fn a_tree_is_less_noisy_than_flat_grpo_at_equal_cost() {
        for decisive in 0..TURNS {
            let ratios = [None, Some(decisive)].map(|fork_at| {
                let [played, stray, noise] = measure(decisive, (8, 4), fork_at);
                let [_, flat_stray, flat_noise] =
                    measure(decisive, ((played / TURNS as f64).ceil() as usize, 0), Some(0));
                assert!(stray < flat_stray);
                [stray / flat_stray, noise / flat_noise]
            });
            println!(
                "turn {}: stray advantage and gradient noise against flat, uniform then aimed: {ratios:.2?}",
                decisive + 1
            );
            // Where little comes before the decisive turn, siblings share little, and are about as good as more roots.
            assert!(decisive < TURNS / 2 || ratios.iter().all(|[_, noise]| *noise < 1.0));
        }
    }
}
