//! Linear maps over GF(2), between numbers of up to 64 bits.

/// A map that is given by the image of each input bit, the lowest first. Further bits map to zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Linear(Vec<u64>);

impl FromIterator<u64> for Linear {
    fn from_iter<I: IntoIterator<Item = u64>>(images: I) -> Self {
        Linear(images.into_iter().collect())
    }
}

impl Linear {
    pub fn images(&self) -> &[u64] {
        &self.0
    }

    pub fn apply(&self, input: u64) -> u64 {
        self.0
            .iter()
            .enumerate()
            .filter(|(bit, _)| input >> bit & 1 == 1)
            .fold(0, |sum, (_, image)| sum ^ image)
    }

    /// The output bits that some input sets.
    pub fn reach(&self) -> u64 {
        self.0.iter().fold(0, |all, image| all | image)
    }

    /// This map followed by `outer`, which must be linear.
    pub fn map(&self, outer: impl Fn(u64) -> u64) -> Linear {
        self.0.iter().map(|&image| outer(image)).collect()
    }

    /// `inner` followed by this map.
    pub fn compose(&self, inner: &Linear) -> Linear {
        inner.map(|image| self.apply(image))
    }

    /// A map that takes each output of this one to an input that gives it, by Gauss-Jordan elimination.
    pub fn invert(&self) -> Linear {
        // Pairs of an output and its input. The highest bit of each output is in no other.
        let mut basis: Vec<(u64, u64)> = Vec::new();
        let cancel = |pair: &mut (u64, u64), (output, input): (u64, u64)| {
            if pair.0 >> output.ilog2() & 1 == 1 {
                *pair = (pair.0 ^ output, pair.1 ^ input);
            }
        };
        for (bit, &image) in self.0.iter().enumerate() {
            let mut pair = (image, 1 << bit);
            basis.iter().for_each(|&known| cancel(&mut pair, known));
            if pair.0 != 0 {
                basis.iter_mut().for_each(|known| cancel(known, pair));
                basis.push(pair);
            }
        }
        let mut images = vec![0; (u64::BITS - self.reach().leading_zeros()) as usize];
        basis.into_iter().for_each(|(output, input)| images[output.ilog2() as usize] = input);
        Linear(images)
    }
}
