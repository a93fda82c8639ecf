//! What each chip can do. Passes and kernels ask for a [`Feature`] and never compare chip numbers.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// An ability that only some chips have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// `cp.async`: a thread copies to shared memory without passing through registers.
    AsyncCopy,
    /// `mma.sync` 16 deep for 16-bit floats, and 32 deep for 8-bit integers.
    DeepMma,
    /// bf16 conversions and tensor-core operands.
    Bf16,
    /// `cp.async.bulk`, and the mbarriers that count its bytes.
    BulkCopy,
    /// A kernel may start before the previous one has finished.
    DependentLaunch,
    /// `wgmma`, and moving registers between warpgroups.
    Wgmma,
}

impl Feature {
    /// Each feature under its name in `.ph` source, as in `chip.async_copy`.
    pub(crate) const NAMED: [(&str, Feature); 6] = [
        ("async_copy", Feature::AsyncCopy),
        ("deep_mma", Feature::DeepMma),
        ("bf16", Feature::Bf16),
        ("bulk_copy", Feature::BulkCopy),
        ("dependent_launch", Feature::DependentLaunch),
        ("wgmma", Feature::Wgmma),
    ];
}

#[derive(Debug)]
struct Traits {
    name: &'static str,
    capability: (u32, u32),
    target: &'static str,
    ptx_version: u32,
    block_shared_kib: u32,
    sm_shared_kib: u32,
    sm_threads: u32,
    features: &'static [Feature],
}

#[rustfmt::skip]
static CHIPS: [Traits; 6] = {
    use Feature::*;
    const AMPERE: &[Feature] = &[AsyncCopy, DeepMma, Bf16];
    const HOPPER: &[Feature] = &[AsyncCopy, DeepMma, Bf16, BulkCopy, DependentLaunch, Wgmma];
    const BLACKWELL: &[Feature] = &[AsyncCopy, DeepMma, Bf16, BulkCopy, DependentLaunch];
    [
        Traits { name: "sm_75", capability: (7, 5), target: "sm_75", ptx_version: 80, block_shared_kib: 64, sm_shared_kib: 64, sm_threads: 1024, features: &[] },
        Traits { name: "sm_80", capability: (8, 0), target: "sm_80", ptx_version: 80, block_shared_kib: 163, sm_shared_kib: 164, sm_threads: 2048, features: AMPERE },
        Traits { name: "sm_86", capability: (8, 6), target: "sm_86", ptx_version: 80, block_shared_kib: 99, sm_shared_kib: 100, sm_threads: 1536, features: AMPERE },
        Traits { name: "sm_89", capability: (8, 9), target: "sm_89", ptx_version: 80, block_shared_kib: 99, sm_shared_kib: 100, sm_threads: 1536, features: AMPERE },
        Traits { name: "sm_90", capability: (9, 0), target: "sm_90a", ptx_version: 80, block_shared_kib: 227, sm_shared_kib: 228, sm_threads: 2048, features: HOPPER },
        Traits { name: "sm_120", capability: (12, 0), target: "sm_120", ptx_version: 87, block_shared_kib: 99, sm_shared_kib: 100, sm_threads: 1536, features: BLACKWELL },
    ]
};

/// A target that kernels are compiled for. It parses from, and displays as, a name such as `sm_90`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Chip(usize);

/// A name that is none of the supported chips'.
#[derive(Clone, Debug, thiserror::Error)]
#[error("unknown chip `{0}`; choose from {known}", known = CHIPS.each_ref().map(|chip| chip.name).join(", "))]
pub struct UnknownChip(String);

impl Chip {
    pub const SM_75: Chip = Chip(0);
    pub const SM_80: Chip = Chip(1);
    pub const SM_86: Chip = Chip(2);
    pub const SM_89: Chip = Chip(3);
    pub const SM_90: Chip = Chip(4);
    pub const SM_120: Chip = Chip(5);

    /// Every supported chip, oldest first.
    pub fn all() -> impl DoubleEndedIterator<Item = Chip> {
        (0..CHIPS.len()).map(Chip)
    }

    /// The newest chip whose code runs on a card of this compute capability, if any does.
    pub fn for_capability(major: u32, minor: u32) -> Option<Chip> {
        Chip::all().rfind(|chip| chip.runs_on(major, minor))
    }

    /// Whether a card of this compute capability accepts this chip's PTX.
    pub fn runs_on(self, major: u32, minor: u32) -> bool {
        let Traits { capability, target, .. } = *self.traits();
        let portable = !target.ends_with('a');
        capability == (major, minor) || (portable && capability < (major, minor))
    }

    fn traits(self) -> &'static Traits {
        &CHIPS[self.0]
    }

    pub fn name(self) -> &'static str {
        self.traits().name
    }

    pub fn has(self, feature: Feature) -> bool {
        self.traits().features.contains(&feature)
    }

    /// The most shared memory that one block may have, in bytes.
    pub fn block_shared_bytes(self) -> u32 {
        self.traits().block_shared_kib << 10
    }

    /// The shared memory of one SM, in bytes. From sm_80 the driver keeps 1 KiB of it for each block.
    pub fn sm_shared_bytes(self) -> u32 {
        self.traits().sm_shared_kib << 10
    }

    /// The most threads resident on one SM.
    pub fn sm_threads(self) -> u32 {
        self.traits().sm_threads
    }

    /// The PTX `.target`, and the PTX version times ten.
    #[doc(hidden)]
    pub fn ptx_target(self) -> (&'static str, u32) {
        (self.traits().target, self.traits().ptx_version)
    }
}

impl FromStr for Chip {
    type Err = UnknownChip;

    fn from_str(name: &str) -> Result<Self, UnknownChip> {
        let matches =
            |chip: &Chip| [chip.name(), chip.traits().target].iter().any(|n| n.eq_ignore_ascii_case(name));
        Chip::all().find(matches).ok_or_else(|| UnknownChip(name.to_owned()))
    }
}

impl TryFrom<String> for Chip {
    type Error = UnknownChip;

    fn try_from(name: String) -> Result<Self, UnknownChip> {
        name.parse()
    }
}

impl From<Chip> for String {
    fn from(chip: Chip) -> String {
        chip.name().to_owned()
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_cards_run_the_nearest_older_portable_target() {
        assert_eq!(Chip::for_capability(7, 0), None);
        assert_eq!(Chip::for_capability(8, 7), Some(Chip::SM_86));
        assert_eq!(Chip::for_capability(9, 0), Some(Chip::SM_90));
        assert_eq!(Chip::for_capability(10, 0), Some(Chip::SM_89));
        assert_eq!(Chip::for_capability(12, 1), Some(Chip::SM_120));
    }
}
