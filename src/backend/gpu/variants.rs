//! The tensor types that a card's kernels are compiled for, and the variants of the modules that follow from them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use preheat_quant::TensorType;

use super::compute::kernels::{MODULES, Module, TypeUse};

/// Every variant takes these too. They need few registers, and often share a launch with another type.
const COMPANIONS: [TensorType; 2] = [TensorType::F32, TensorType::Q8_0];
/// Each main type costs a compilation.
const MAX_MAIN_TYPES: usize = 6;

#[derive(Clone, Debug)]
pub struct KernelTypes {
    pub(super) all: BTreeSet<TensorType>,
    /// Those that get kernels of their own.
    main: Vec<TensorType>,
}

/// A module, and the types that one compilation of it takes.
pub struct Variant {
    pub module: &'static Module,
    pub types: BTreeSet<TensorType>,
}

impl Variant {
    /// A bit for each of GGUF's type numbers that it takes.
    pub fn type_mask(&self) -> u64 {
        self.types.iter().fold(0, |mask, &kind| mask | 1 << kind as u32)
    }
}

impl KernelTypes {
    /// For tensors of these types and sizes. The types with the most bytes are the main ones.
    pub fn of(tensors: impl IntoIterator<Item = (TensorType, u64)>) -> Self {
        // The self-test needs F32, whatever the model has.
        let mut sizes = BTreeMap::from([(TensorType::F32, 0u64)]);
        for (kind, bytes) in tensors.into_iter().filter(|(kind, _)| kind.is_supported()) {
            let total = sizes.entry(kind).or_default();
            *total = total.saturating_add(bytes);
        }
        let mut main: Vec<_> = sizes.keys().copied().filter(|kind| !COMPANIONS.contains(kind)).collect();
        if main.len() == 1 {
            main.clear();
        }
        main.retain(|kind| sizes[kind] > 0);
        main.sort_by_key(|kind| Reverse(sizes[kind]));
        main.truncate(MAX_MAIN_TYPES);
        Self { all: sizes.into_keys().collect(), main }
    }

    /// Every supported type, with the commonest as the main one.
    pub fn supported() -> Self {
        Self::of(TensorType::supported().map(|kind| (kind, u64::from(kind == TensorType::Q4_K))))
    }

    /// Each type's own variants.
    #[cfg(test)]
    pub(super) fn own_variants() -> Vec<Variant> {
        let kinds = TensorType::supported().filter(|&kind| kind != TensorType::F32);
        let variants = kinds.flat_map(|kind| Self::of([(kind, 1), (TensorType::Q8_0, 1)]).variants());
        variants.filter(|variant| variant.module.types == TypeUse::AllAndEachMain).collect()
    }

    /// Module by module. A module's first variant takes all types that it can use.
    pub(super) fn variants(&self) -> Vec<Variant> {
        let mut variants = Vec::new();
        for module in MODULES {
            let types = if module.types == TypeUse::None { BTreeSet::new() } else { self.all.clone() };
            variants.push(Variant { module, types });
            for main in self.main.iter().filter(|_| module.types == TypeUse::AllAndEachMain) {
                let types = self.all.iter().filter(|&kind| kind == main || COMPANIONS.contains(kind));
                variants.push(Variant { module, types: types.copied().collect() });
            }
        }
        variants
    }
}

#[cfg(test)]
mod tests {
    use TensorType::*;

    use super::*;

    #[test]
    fn each_main_type_gets_a_variant_unless_it_is_the_only_one() {
        let matvec = |tensors: &[(TensorType, u64)]| -> Vec<Vec<TensorType>> {
            let variants = KernelTypes::of(tensors.iter().copied()).variants().into_iter();
            variants
                .filter(|each| each.module.name == "matvec")
                .map(|each| Vec::from_iter(each.types))
                .collect()
        };
        assert_eq!(matvec(&[(Q4_K, 9), (Q8_0, 1), (I32, 1)]), [[F32, Q8_0, Q4_K]]);
        assert_eq!(matvec(&[(Q4_K, 1), (Q6_K, 2)]), [&[F32, Q4_K, Q6_K][..], &[F32, Q6_K], &[F32, Q4_K]]);
    }
}
