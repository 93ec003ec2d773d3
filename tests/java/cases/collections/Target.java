import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.LinkedList;
import java.util.TreeSet;
import java.util.concurrent.ConcurrentSkipListSet;

/** The JDK's own classes, in loops that are hot enough to be compiled. */
final class Target {
    private Target() {}

    static int sum(Collection<Integer> numbers) {
        int sum = 0;
        for (int number : numbers) {
            sum += number;
        }
        return sum;
    }

    static void calls() {
        Collection<Integer> small = new ArrayList<>(Arrays.asList(1, 2, 3));
        for (int round = 0; round < 20_000; round++) {
            sum(small);
        }
        Collection<Integer> marked = Arrays.asList(-777_001, -777_002);
        for (Collection<Integer> numbers :
             Arrays.asList(new ArrayList<Integer>(), new LinkedList<Integer>(), new ArrayDeque<Integer>(),
                           new TreeSet<Integer>(), new ConcurrentSkipListSet<Integer>())) {
            Case.say("add -777002\nadd -777001\nnext -777002\nnext -777001");
            numbers.add(-777_002);
            numbers.add(-777_001);
            sum(numbers);
        }
        Case.say("next -777001\nnext -777002");
        sum(marked);
    }
}
