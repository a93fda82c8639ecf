use std::collections::BTreeSet;

#[test]
fn the_documented_variables_are_those_that_are_read() {
    let rows =
        include_str!("../../../docs/environment.md").lines().filter_map(|line| line.strip_prefix("| `"));
    let documented: BTreeSet<&str> = rows.filter_map(|row| row.split('`').next()).collect();
    assert_eq!(documented, phobos_ir::env::ALL.iter().map(|variable| variable.name()).collect());
}
