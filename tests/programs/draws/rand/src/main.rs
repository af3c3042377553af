//! For each line of input, prints a draw from each version's `ThreadRng`, or else from a seeded generator.

use rand9::{Rng, SeedableRng};

fn main() {
    let mut seeded = std::env::args().nth(1).map(|_| Box::new(rand9::rngs::StdRng::seed_from_u64(1)));
    for _ in std::io::stdin().lines() {
        match &mut seeded {
            Some(seeded) => println!("{:x}", seeded.random::<u64>()),
            None => println!("{:x} {:x}", rand8::random::<u64>(), rand9::random::<u64>()),
        }
    }
}
