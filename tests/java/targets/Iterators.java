import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Scanner;

/** Takes numbers, and makes that many short-lived iterators for each. Zero misuses one. */
public final class Iterators {
    private Iterators() {}

    public static void main(String[] arguments) {
        List<Integer> lasting = new ArrayList<>(List.of(1, 2));
        Scanner input = new Scanner(System.in);
        System.out.println("ready");
        while (input.hasNextInt()) {
            int count = input.nextInt();
            for (int round = 0; round < count; round++) {
                List<Integer> list = round % 8 == 0 ? new ArrayList<>(lasting) : lasting;
                Iterator<Integer> iterator = list.iterator();
                iterator.next();
                if (round % 8 == 0) {
                    iterator.remove();
                    iterator.next();
                }
            }
            if (count == 0) {
                Iterator<Integer> stale = lasting.iterator();
                lasting.add(3);
                try {
                    stale.next();
                } catch (java.util.ConcurrentModificationException expected) {
                    lasting.remove(2);
                }
            }
            System.gc();
            System.out.println("done");
        }
    }
}
