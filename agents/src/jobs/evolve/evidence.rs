//! Whether paired rewards show a gain that chance would rarely give.

/// Up to this many pairs that differ, every case is counted.
const MAX_EXACT: usize = 16;
const SAMPLES: u64 = 100_000;

/// The one-sided p-value of a sign-flip test: how often the sum is as large if each pair could have gone either way.
pub fn chance_of(gains: &[f64]) -> f64 {
    let gains = Vec::from_iter(gains.iter().copied().filter(|gain| *gain != 0.0));
    let slack = 1e-9 * gains.iter().map(|gain| gain.abs()).sum::<f64>();
    // The sum is no smaller just when the gains that are flipped add up to nothing or less.
    let is_as_large = |is_flipped: &mut dyn FnMut(usize) -> bool| {
        gains.iter().enumerate().filter(|(place, _)| is_flipped(*place)).map(|(_, gain)| gain).sum::<f64>() <= slack
    };
    if gains.len() <= MAX_EXACT {
        let cases = 1u32 << gains.len();
        return (0..cases).filter(|case| is_as_large(&mut |place| case >> place & 1 == 1)).count() as f64
            / f64::from(cases);
    }
    let mut random = fastrand::Rng::with_seed(0);
    ((0..SAMPLES).filter(|_| is_as_large(&mut |_| random.bool())).count() + 1) as f64 / (SAMPLES + 1) as f64
}

#[cfg(test)]
mod tests {
    use super::chance_of;

    #[test]
    fn it_agrees_with_the_binomial_distribution() {
        let of = |wins: usize, losses: usize| chance_of(&[vec![1.0; wins], vec![-1.0; losses], vec![0.0; 3]].concat());
        assert_eq!([of(0, 0), of(5, 0), of(4, 1), of(0, 2)], [1.0, 1.0 / 32.0, 6.0 / 32.0, 1.0]);
        assert!((of(15, 5) - 21_700.0 / 1_048_576.0).abs() < 0.002);
        assert_eq!(chance_of(&[0.1, 0.2, -0.3]), 5.0 / 8.0);
    }

    #[test]
    fn an_edit_that_does_nothing_is_seldom_kept() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut trial = || chance_of(&Vec::from_iter((0..10).map(|_| random.f64() - random.f64())));
        let kept = (0..400).filter(|_| trial() <= 0.05).count();
        assert!((8..=32).contains(&kept), "{kept}");
    }
}
